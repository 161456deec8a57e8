"""The engine of `WorkflowEngineBuilder`, which runs on a storage, queue and scheduler that the application supplies."""
