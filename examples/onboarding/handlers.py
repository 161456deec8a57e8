"""The tasks and the subscriber of the onboarding. Printing and a dict replace the external services."""

import towpath as tp

app = tp.App()

callback_paths: dict[str, str] = {}
"""The signing service's records: by contract, where to report the answer."""


@app.task
def send_contract(hire: str, job: tp.Job) -> None:
    print(f"contract {job.instance_id} sent to {hire}")


@app.on("case.external.waiting")
def register_callback(event: tp.OutboxEvent) -> None:
    # The event comes after the wait is stored, so the callback cannot be early. It may come twice.
    if event.data["definitionID"] == "onboarding":
        callback_paths[event.instance_id] = f"/signed/{event.data['token']}"


@app.task
def create_account(hire: str, system: str) -> str:
    return f"{hire}@{system}"


@app.task
def welcome(hire: str, issued: list) -> None:
    print(f"welcome, {hire}: {', '.join(map(str, issued))}")
