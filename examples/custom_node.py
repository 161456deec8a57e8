"""COOL_OFF, a node type of your own: it holds a token for some minutes, unless a variable says that it is urgent."""

import msgspec

import towpath as tp


class CoolOffConfig(msgspec.Struct, rename="camel", forbid_unknown_fields=True):
    minutes: int
    urgent_variable: str = "urgent"


class CoolOff(tp.NodeHandler):
    node_type = "COOL_OFF"
    config_type = CoolOffConfig

    def validate(self, node, config, edges):
        if not 1 <= config.minutes <= 1440:
            yield f"minutes must be from 1 to 1440, not {config.minutes}"
        if len(edges) != 1:
            yield f"it needs exactly one outgoing edge, and has {len(edges)}"

    def enter(self, step, token, node):
        if step.variables(token).get(node.config.urgent_variable):
            step.take(token, node.edges[0])
        else:
            due_ms = step.now_ms + node.config.minutes * 60_000
            step.wait(token, timer=tp.Slot(due_ms, armed_ms=step.now_ms))

    def trigger(self, step, token, node, trigger):
        if isinstance(trigger, tp.TimerFired):
            step.set(token, {"cooled_minutes": node.config.minutes})
            step.take(token, node.edges[0])
        else:
            super().trigger(step, token, node, trigger)
