"""What concurrent iterations see of each other's writes."""

import pytest

import towpath as tp
from tests.support.random_bpmn import start_bpmn
from towpath.testing import Simulation

var = tp.var


async def start_iterations(sim, *steps, context=None, **options):
    options = {"for_each": "items", "output": "out", "into": "all"} | options
    await sim.deploy(tp.workflow("flow", tp.subprocess("each", *steps, **options)))
    return await sim.start("flow", {"items": [1, 2], **(context or {})})


async def test_iteration_reads_back_its_results_and_assignments(sim):
    steps = (
        tp.assign(double=var("item") * 2),
        tp.task("fetch", into="document"),
        tp.human("review", into="checks.review"),
        tp.message("paid", key="item", into="payment"),
        tp.assign(out=[var("double"), var("document"), var("checks"), var("payment")]),
    )
    await start_iterations(sim, *steps, context={"checks": {"adult": True}})
    for suffix in "12":
        await sim.complete("fetch", f"d{suffix}")
    for suffix in "12":
        await sim.act("review", data=f"r{suffix}")
    await sim.message("paid", key="2", payload="p2")
    context = (await sim.message("paid", key="1", payload="p1")).context
    assert context["all"] == [[2 * n, f"d{n}", {"adult": True, "review": f"r{n}"}, f"p{n}"] for n in (1, 2)]
    assert (context["document"], context["checks"]) == ("d2", {"adult": True, "review": "r2"})


async def test_iteration_that_skips_a_step_does_not_read_the_result_of_another(sim):
    results = tp.when(var("item") == 1, tp.task("a", into="discount"), tp.task("b", into="note"))
    steps = results, tp.task("c"), tp.assign(out=[var("discount"), var("note", "none")])
    await start_iterations(sim, *steps, context={"discount": 0})
    await sim.complete("a", 10)
    await sim.complete("b", "vip")
    await sim.complete("c")
    assert (await sim.complete("c")).context["all"] == [[10, "vip"], [0, "none"]]


async def test_merged_result_in_a_file_belongs_to_its_iteration(sim):
    multi_instance = {"count": 2, "output": {"+": [{"var": "price"}, 0]}, "resultVariable": "all"}
    await start_bpmn(sim, "start>box box:start1>a>b", box={"multiInstance": multi_instance})
    for node, result in [("a", {"price": 1}), ("a", {"price": 2}), ("b", None), ("b", None)]:
        observation = await sim.complete(node, result)
    assert observation.context == {"price": 2, "all": [1, 2]}


async def test_nested_iterations_each_read_their_own(sim):
    inner_steps = tp.task("b", into="y"), tp.task("c"), tp.assign(pair=[var("x"), var("y")], sum=var("sum") + var("y"))
    inner = tp.subprocess("inner", *inner_steps, count=2, output="pair", into="pairs")
    await start_iterations(
        sim, tp.assign(sum=0), tp.task("a", into="x"), inner, tp.task("d"), tp.assign(out=[var("pairs"), var("sum")])
    )
    for node, result in zip("aabbbbccccdd", ["p", "q", 1, 2, 3, 4, *[None] * 6], strict=True):
        observation = await sim.complete(node, result)
    assert observation.context["all"] == [[[["p", 1], ["p", 2]], 3], [[["q", 3], ["q", 4]], 7]]


async def test_accumulations_and_flags_are_shared(sim):
    add = tp.assign({"total": var("total", 0) + var("item"), "stats.count": var("stats.count") + 1})
    flag = tp.when(var("item") == 1, tp.assign(stop=True))
    steps = add, tp.task("a", into="stats.last"), add, flag, tp.assign(out=var("stop", False))
    await start_iterations(sim, *steps, context={"stats": {"count": 0}})
    await sim.complete("a", "x")
    context = (await sim.complete("a", "y")).context
    assert (context["total"], context["stats"], context["all"]) == (6, {"count": 4, "last": "y"}, [True, True])


async def test_dotted_output_leaves_the_other_members_of_its_variable_visible(sim):
    steps = tp.task("a", into="order.price"), tp.assign({"order.total": var("order.price") * var("order.count")})
    await start_iterations(sim, *steps, context={"order": {"count": 10}}, output="order.total")
    await sim.complete("a", 1)
    assert (await sim.complete("a", 2)).context == {"items": [1, 2], "order": {"count": 10}, "all": [10, 20]}


async def test_until_sees_the_results_of_all_iterations(sim):
    steps = tp.when(var("item") == 1, tp.task("legal", into="legal")).otherwise(tp.task("finance", into="finance"))
    until = var("legal", False) & var("finance", False)
    await start_iterations(sim, steps, context={"items": [1, 2, 3]}, until=until, output="item")
    await sim.complete("legal", True)
    assert (await sim.complete("finance", True)).context["all"] == [1, 2, None]


async def test_sequential_iteration_reads_the_result_of_the_one_before(sim):
    await start_iterations(sim, tp.assign(out=var("last", 0)), tp.task("a", into="last"), sequential=True)
    await sim.complete("a", 5)
    assert (await sim.complete("a", 6)).context == {"items": [1, 2], "last": 6, "all": [0, 5]}


async def test_handlers_and_registered_effects_read_their_own_iteration():
    app = tp.App()

    @app.effect
    def count_item(context):
        return {"total": context.get("total", 0) + context["item"], "label": f"#{context['item']}"}

    @app.task
    async def fetch(item):
        return item * 10

    @app.task
    async def summarize(label, document):
        return f"{label}:{document}"

    steps = (
        tp.effect(count_item),
        tp.task(fetch, into="document"),
        tp.task(summarize, into="out"),
        tp.effect(count_item),
    )
    async with Simulation(app) as sim:
        context = (await start_iterations(sim, *steps)).context
    assert (context["all"], context["total"]) == (["#1:10", "#2:20"], 6)


async def test_absent_output_variable_is_a_fault(sim):
    observation = await start_iterations(sim, tp.assign(price=1), output=var("pirce"))
    assert observation.incidents
    assert "'pirce' is absent" in (await sim.instance()).incidents[0].message


@pytest.mark.parametrize("sequential", [False, True])
@pytest.mark.parametrize(
    ("output", "context", "expected"),
    [
        (var("price", 0), {}, [5, 0]),
        (var("price"), {"price": 7}, [5, 7]),
        ("price", {"price": 7}, [5, None]),
        (var("item"), {}, [1, 2]),
    ],
    ids=["default", "outer", "name", "item"],
)
async def test_output_of_an_iteration_that_does_not_write_it(sim, sequential, output, context, expected):
    step = tp.when(var("item") == 1, tp.assign(price=5))
    observation = await start_iterations(sim, step, output=output, sequential=sequential, context=context)
    assert observation.context["all"] == expected
    if expected != [1, 2]:
        assert observation.context.get("price") == context.get("price")
