import base64
import json
import os
import shutil
import ssl
import subprocess
import traceback

import pytest

import observer
from observer.routing import proxy_for
from observer.transport import Transport
from tests.support.databases import require
from tests.support.jobs import stored_steps
from tests.support.relay import relaying
from tests.support.servers import TOKEN

# Only ever asked of the tests' own proxy, so it is never looked up.
NAME = "observer.test"


@pytest.fixture(autouse=True)
def plain_environment(monkeypatch):
    for name in list(os.environ):
        if name.upper().endswith(("_PROXY", "_CA_BUNDLE")) or name.startswith("SSL_CERT_"):
            monkeypatch.delenv(name)


@pytest.fixture(scope="module")
def authority(tmp_path_factory):
    """A private authority's certificate, and a server context with a certificate that it signed."""
    directory, openssl = tmp_path_factory.mktemp("tls"), require(shutil.which("openssl"), "OpenSSL")
    new = [openssl, "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes", "-days", "2"]
    for options in (
        "-subj /CN=authority -keyout ca.key -out ca.pem",
        "-subj /CN=server -keyout server.key -out server.pem -CA ca.pem -CAkey ca.key "
        f"-addext basicConstraints=CA:FALSE -addext subjectAltName=IP:127.0.0.1,DNS:{NAME}",
    ):
        subprocess.run([*new, *options.split()], cwd=directory, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(directory / "server.pem", directory / "server.key")
    return str(directory / "ca.pem"), context


def assert_delivers(server, url):
    run = server.run(url=url)
    run.log({"x": 0.5}, 1)
    assert run.close(60)
    assert stored_steps(server, run.id) == [1]


def test_a_private_authority_is_trusted_only_when_named(elsewhere, authority, monkeypatch):
    path, context = authority
    with relaying(elsewhere.url, tls=context) as front:
        with pytest.raises(observer.ObserverError, match=r"CERTIFICATE_VERIFY_FAILED.*OBSERVER_CA_BUNDLE"):
            observer.Client(front.url, TOKEN).runs()
        assert front.seen == []
        for variable in ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "OBSERVER_CA_BUNDLE"):
            with monkeypatch.context() as patch:
                patch.setenv(variable, path)
                assert_delivers(elsewhere, front.url)
        monkeypatch.setenv("OBSERVER_CA_BUNDLE", path + ".missing")
        with pytest.raises(observer.ObserverError, match=r"OBSERVER_CA_BUNDLE=.*No such file"):
            observer.Client(front.url, TOKEN).runs()


@pytest.fixture(scope="module")
def certificates(tmp_path_factory):
    """A directory of NAME.pem and NAME.key, made with the commands that tutorials give."""
    directory, openssl = tmp_path_factory.mktemp("certificates"), require(shutil.which("openssl"), "OpenSSL")

    def run_openssl(arguments):
        subprocess.run([openssl, *arguments.split()], cwd=directory, check=True, capture_output=True)

    def create_certificate(name, issuer=None, extension="subjectAltName=IP:127.0.0.1", days=2, common_name=None):
        request = f"req -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN={common_name or name}"
        request += f" -keyout {name}.key" + (f" -addext {extension}" if extension else "")
        if issuer is None:
            run_openssl(f"{request} -x509 -out {name}.pem")
            return
        run_openssl(f"{request} -out {name}.csr")
        signer = f"-CA {issuer}.pem -CAkey {issuer}.key -copy_extensions copy"
        run_openssl(f"x509 -req -in {name}.csr {signer} -days {days} -out {name}.pem")

    create_certificate("root", extension=None)
    create_certificate("other_root", extension=None)
    create_certificate("self_signed")
    create_certificate("leaf", "root")
    create_certificate("common_name_only", "root", extension=None, common_name="localhost")
    create_certificate("other_address", "root", "subjectAltName=IP:127.0.0.2")
    create_certificate("expired", "root", days=-1)
    create_certificate("intermediate", "root", "basicConstraints=CA:TRUE")
    create_certificate("intermediate_leaf", "intermediate")
    create_certificate("not_an_authority", "root", "basicConstraints=CA:FALSE")
    create_certificate("invalid_leaf", "not_an_authority")
    return directory


@pytest.mark.parametrize(
    ("chain", "bundle", "host", "expected_error"),
    [
        ("leaf", "root", "127.0.0.1", None),
        ("self_signed", "self_signed", "127.0.0.1", None),
        ("common_name_only", "root", "localhost", None),
        ("intermediate_leaf intermediate", "root", "127.0.0.1", None),
        ("intermediate_leaf", "intermediate", "127.0.0.1", None),
        ("intermediate_leaf", "root", "127.0.0.1", "does not send its intermediate certificates"),
        ("leaf", "other_root", "127.0.0.1", r"issuer is not in OBSERVER_CA_BUNDLE=.*other_root\.pem"),
        ("self_signed", "root", "127.0.0.1", "self.signed certificate.*issuer is not in"),
        ("other_address", "root", "127.0.0.1", "IP address mismatch.*subjectAltName"),
        ("leaf", "root", "localhost", "Hostname mismatch.*subjectAltName"),
        ("expired", "root", "127.0.0.1", "has expired.*clock"),
        ("invalid_leaf not_an_authority", "root", "127.0.0.1", "invalid CA certificate"),
    ],
)
def test_certificates_are_verified_as_curl_does(
    certificates, tmp_path, monkeypatch, chain, bundle, host, expected_error
):
    names, bundle_path = chain.split(), certificates / f"{bundle}.pem"
    (tmp_path / "chain.pem").write_text("".join((certificates / f"{name}.pem").read_text() for name in names))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "chain.pem", certificates / f"{names[0]}.key")
    monkeypatch.setenv("OBSERVER_CA_BUNDLE", str(bundle_path))
    with relaying(None, lambda exchange: exchange.answer(200, b'{"items": []}'), context) as server:
        url = server.url.replace("127.0.0.1", host)
        curl = [require(shutil.which("curl"), "curl"), "--silent", "--ipv4", "--cacert", bundle_path, url]
        assert subprocess.run(curl, capture_output=True).returncode == (60 if expected_error else 0)
        transport = Transport(url, TOKEN, str(tmp_path))
        if expected_error is None:
            assert transport.request("GET", "/projects") == b'{"items": []}'
            return
        with pytest.raises(observer.ObserverError, match=expected_error) as raised:
            transport.request("GET", "/projects")
        assert "name a private authority" not in str(raised.value)
        assert server.seen == []


def test_https_to_a_plain_port_names_the_scheme(elsewhere):
    with pytest.raises(observer.ObserverError, match="may need http://"):
        observer.Client(elsewhere.url.replace("http:", "https:"), TOKEN).runs()


def test_a_missing_ssl_cert_file_is_named(authority, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", authority[0] + ".missing")
    with relaying(tls=authority[1]) as front, pytest.raises(observer.ObserverError, match=r"\.missing does not exist"):
        observer.Client(front.url, TOKEN).runs()


def test_http_goes_through_the_proxy_with_its_credentials(elsewhere, monkeypatch):
    with relaying(elsewhere.url) as proxy:
        monkeypatch.setenv("http_proxy", proxy.url.replace("//", "//me:p%40ss@"))
        assert_delivers(elsewhere, f"http://{NAME}")
    for _, path, headers, _ in proxy.seen:
        assert path.startswith(f"http://{NAME}/api/v1/ingest")
        assert headers["proxy-authorization"] == f"Basic {base64.b64encode(b'me:p@ss').decode()}"


def test_https_is_tunnelled_and_the_certificate_must_name_the_server(elsewhere, authority, monkeypatch):
    with relaying(elsewhere.url, tls=authority[1]) as front, relaying(front.url) as proxy:
        monkeypatch.setenv("HTTPS_PROXY", proxy.url)
        monkeypatch.setenv("OBSERVER_CA_BUNDLE", authority[0])
        assert_delivers(elsewhere, f"https://{NAME}")
        assert {path for _, path, _, _ in proxy.seen} == {f"{NAME}:443"}
        assert TOKEN not in repr(proxy.seen)
        with pytest.raises(observer.ObserverError, match="mismatch"):
            observer.Client(f"https://other.{NAME}", TOKEN).runs()


@pytest.mark.parametrize(
    ("url", "no_proxy", "proxied"),
    [
        ("http://a.corp.test", "", True),
        ("http://a.corp.test", "other.test, .corp.test", False),
        ("http://acorp.test", "corp.test", True),
        ("http://a.corp.test:8470", "a.corp.test:8470", False),
        ("http://a.corp.test", "other.test,*", False),
        ("http://192.0.2.7:8470", "192.0.2.0/24", False),
        ("http://198.51.100.7", "192.0.2.0/24", True),
        ("http://127.0.0.1:8470", "", False),
        ("http://[::1]:8470", "", False),
        ("http://localhost:8470", "", False),
    ],
)
def test_loopback_and_no_proxy_go_direct(url, no_proxy, proxied):
    assert (proxy_for(url, {"ALL_PROXY": "proxy.test:3128", "NO_PROXY": no_proxy}) is not None) == proxied


def test_no_secret_appears_in_an_error(monkeypatch):
    def shown(call):
        with pytest.raises((observer.ObserverError, ValueError)) as raised:
            call()
        return "".join(traceback.format_exception(raised.value, limit=0))

    def echo(exchange):
        exchange.answer(400, json.dumps({"error": f"bad \x1b[2J {exchange.headers['Authorization']}"}).encode())

    with relaying(None, echo) as relay:
        assert shown(observer.Client(relay.url, "hunter2 \\é").runs).endswith("400: bad \\x1b[2J Bearer ***\n")
        monkeypatch.setenv("http_proxy", relay.url.replace("http://", "socks5://me:hunter2@"))
        message = shown(observer.Client(f"http://{NAME}").runs)
    assert "http_proxy must look like" in message
    assert "hunter2" not in message + shown(lambda: observer.Client("http://me:hunter2@127.0.0.1:port"))
