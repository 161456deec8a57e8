from tests.support.shops import Shop


async def test_a_preloaded_gunicorn_queues_and_a_separate_worker_ships(tmp_path):
    shop = Shop("django_shop", tmp_path)
    shop.run("django migrate --run-syncdb --settings shop.settings")
    web, worker = "gunicorn --preload --workers 2 --bind fd://{fd} shop.wsgi", "towpath worker shop.worker:app"
    async with shop.run_servers(web, worker) as client:
        await shop.assert_orders_commit_and_roll_back(client)
