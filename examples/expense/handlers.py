"""The tasks of the expense approval. They print instead of sending email and calling the bank."""

import towpath as tp

MANAGERS = {"engineer": "engineering-manager", "sales-rep": "sales-manager"}
DIRECTORS = ["finance-director", "operations-director", "technical-director"]

app = tp.App()


@app.task
def find_approvers(employee: str) -> dict:
    if employee not in MANAGERS:
        # Nothing catches this code, so it opens an incident: correct the name or MANAGERS, then retry.
        raise tp.TaskError("NO_MANAGER", f"{employee!r} has no manager")
    return {"manager": MANAGERS[employee], "directors": DIRECTORS}


@app.task
def remind_manager(approvers: dict, employee: str, amount: float) -> None:
    send_reminder(approvers["manager"], employee, amount)


@app.task
def remind_director(director: str, employee: str, amount: float) -> None:
    send_reminder(director, employee, amount)


@app.task(retry=tp.Retry(attempts=5))
def pay(employee: str, amount: float, job: tp.Job) -> str:
    print(f"paid {amount:.2f} to {employee}")
    return f"transfer-{job.key[:8]}"  # Give the bank job.key, so that a repeated attempt pays once.


def send_reminder(approver: str, employee: str, amount: float) -> None:
    print(f"reminder to {approver}: {employee} claims {amount:.2f}")
