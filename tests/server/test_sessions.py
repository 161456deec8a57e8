import towpath as tp


async def test_session_is_shared_by_servers_until_logout(db_url, serve, token):
    first, second = [await serve(tp.create_server(tp.App(db_url), token=token)) for _ in range(2)]
    async with first.client(token=False) as client:

        async def get_status(served, cookie):
            return (await client.get(f"{served.url}/metrics", headers=cookie)).status_code

        async def log_in():
            response = await client.post("/login", data={"token": f"{token} "})
            client.cookies.clear()
            return {"cookie": response.headers["set-cookie"].partition(";")[0]}

        cookie, other_cookie = await log_in(), await log_in()
        assert (await client.get("/logout", headers=cookie)).status_code == 405
        assert (await client.post("/logout", headers=cookie | {"sec-fetch-site": "cross-site"})).status_code == 403
        assert await get_status(second, cookie) == 200
        assert (await client.post("/logout", headers=cookie)).headers["location"] == "/login"
        restarted = await serve(tp.create_server(tp.App(db_url), token=token))
        for served in first, second, restarted:
            assert [await get_status(served, cookie), await get_status(served, other_cookie)] == [401, 200]
