"""Registers the built-in node handlers."""

from towpath.core.handlers import NodeHandler, NodeHandlerRegistry
from towpath.nodes.activities import subprocess, task, user_task, wait
from towpath.nodes.events import intermediate
from towpath.nodes.gateways import paired, unpaired
from towpath.nodes.scopes import lifecycle, multi_instance


def register_bpmn_handlers(registry: NodeHandlerRegistry) -> None:
    """Add the handlers that every engine has to `registry`: START, END, TASK, SCOPE, gateways and events."""
    for handler_type in (
        lifecycle.StartHandler,
        lifecycle.EndHandler,
        lifecycle.ScopeHandler,
        multi_instance.BodyHandler,
        multi_instance.IterationEndHandler,
        task.TaskHandler,
        paired.XorSplitHandler,
        paired.XorJoinHandler,
        paired.AndSplitHandler,
        paired.AndJoinHandler,
        paired.OrSplitHandler,
        paired.OrJoinHandler,
        paired.EventSplitHandler,
        paired.DiscriminatorHandler,
        unpaired.SplitHandler,
        unpaired.AndEntryHandler,
        unpaired.OrJoinHandler,
        intermediate.MessageHandler,
        intermediate.SignalHandler,
        intermediate.TimerHandler,
        intermediate.ErrorHandler,
        intermediate.EscalationHandler,
    ):
        registry.register(handler_type())


def subprocess_node_handler() -> NodeHandler:
    """Return a new handler for SUBPROCESS nodes."""
    return subprocess.SubprocessHandler()


def wait_node_handler() -> NodeHandler:
    """Return a new handler for WAIT nodes."""
    return wait.WaitHandler()


def register_generic_handlers(registry: NodeHandlerRegistry) -> None:
    """Register the handlers of all built-in node types except SUBPROCESS and WAIT.

    Args:
        registry: The registry that receives the handlers.

    Raises:
        InvalidValue: `registry` has a different handler for one of these types.
    """
    register_bpmn_handlers(registry)
    registry.register(user_task.StateHandler())


def register_advanced_handlers(registry: NodeHandlerRegistry) -> None:
    """Register the handlers of SUBPROCESS and WAIT.

    Args:
        registry: The registry that receives the handlers.

    Raises:
        InvalidValue: `registry` has a different handler for one of these types.
    """
    registry.register(subprocess_node_handler())
    registry.register(wait_node_handler())
