import httpx
import pytest

import observer
from observer_server.errors import StartupError
from tests.support.proxy import nginx
from tests.support.servers import serving


@pytest.mark.parametrize("upstream_path", ["/", ""], ids=["stripping the prefix", "keeping the prefix"])
def test_everything_follows_the_prefix_behind_nginx(tmp_path, upstream_path):
    with (
        serving(root_path="tools/observer/") as server,
        nginx(tmp_path, "/tools/observer/", server.url + upstream_path) as proxy,
        httpx.Client(base_url=proxy, trust_env=False, verify=False) as browser,
    ):
        url = f"{proxy}/tools/observer"
        with server.run(id="a", url=url) as run:
            run.log({"loss": 0.5})
            assert run.flush(60)
        with observer.Client(url, server.token) as client:
            assert client.series("a", "loss").value.tolist() == [0.5]
        assert server.client.run("a").id == "a"
        assert browser.get(f"{url}/healthz").status_code == 200
        assert browser.get(f"{url}/api/v1/runs").status_code == 401

        assert 'data-root="/tools/observer"' in browser.get(f"{url}/runs/a", headers={"Accept": "text/html"}).text
        key = browser.get(f"{url}/sign-in", headers={"Observer-Key": server.token}).json()["key"]
        # A proxy's own basic authentication uses the Authorization header.
        document = browser.get(f"{url}/openapi.json", headers={"Observer-Key": key}, auth=("proxy", "password"))
        assert document.json()["servers"] == [{"url": "/tools/observer"}]


@pytest.mark.parametrize("prefix", ["/api", "/healthz"])
def test_a_prefix_that_is_also_a_route_is_refused(prefix):
    with pytest.raises(StartupError, match="uses itself"), serving(root_path=prefix):
        pass
