"""Deployment over HTTP checks variables and handlers."""

from tests.validation.test_handlers_check import DEFINITION


async def test_deploy_rejects_an_undefined_parameter_and_warns_of_a_missing_handler(app, client):
    app.task("score")(lambda amount: None)
    url, headers = "/api/v1/definitions", {"content-type": "application/yaml"}
    response = await client.post(url, content=DEFINITION.replace("amount", "total"), headers=headers)
    assert response.is_client_error
    assert "UNDEFINED_VARIABLE" in response.text
    assert await app.deployments() == []
    response = await client.post(url, content=DEFINITION, headers=headers)
    assert response.is_success
    assert "MISSING_HANDLER" in response.text
