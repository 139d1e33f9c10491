"""How the environment says to reach a server: through which proxy, and trusting which certificates."""

import contextlib
import ipaddress
import os
import ssl
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote
from urllib.request import proxy_bypass_environment  # type: ignore[attr-defined]

import urllib3

# OpenSSL reads SSL_CERT_FILE and SSL_CERT_DIR by itself.
_CA_VARIABLES = ("OBSERVER_CA_BUNDLE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")
# OpenSSL's X509_V_ERR codes.
_UNKNOWN_ISSUER_CODES = (2, 18, 19, 20, 21)
_VALIDITY_PERIOD_CODES = (9, 10)
_NAME_MISMATCH_CODES = (62, 64)


def open_pool(url: str, environ: Mapping[str, str], **options: Any) -> urllib3.PoolManager:
    """Raises `ValueError` naming a variable that cannot be used, and never a proxy's password."""
    proxy = proxy_for(url, environ)
    if url.startswith("https:"):
        options["ssl_context"] = _trust(environ)
    if proxy is None:
        return urllib3.PoolManager(**options)
    if proxy.scheme == "https":
        options["proxy_ssl_context"] = _trust(environ)
    headers = urllib3.make_headers(proxy_basic_auth=unquote(proxy.auth)) if proxy.auth else None
    return urllib3.ProxyManager(proxy._replace(auth=None).url, proxy_headers=headers, **options)


def proxy_for(url: str, environ: Mapping[str, str]) -> urllib3.util.Url | None:
    target = urllib3.util.parse_url(url)
    names = (name for lower in (f"{target.scheme}_proxy", "all_proxy") for name in (lower, lower.upper()))
    variable = next((name for name in names if environ.get(name, "").strip()), None)
    if variable is None or _is_direct(target, environ.get("no_proxy") or environ.get("NO_PROXY", "")):
        return None
    given = environ[variable].strip()
    with contextlib.suppress(ValueError):
        proxy = urllib3.util.parse_url(given if "://" in given else f"http://{given}")
        if proxy.scheme in ("http", "https") and proxy.host:
            return proxy
    raise ValueError(f"{variable} must look like http://host:port or https://host:port")


def _is_direct(target: urllib3.util.Url, no_proxy: str) -> bool:
    host, entries = (target.host or "").strip("[]"), no_proxy.replace(",", " ").split()
    # A proxy's loopback is another machine's, and must not be handed the token of this one's server.
    if host == "localhost" or "*" in entries or proxy_bypass_environment(target.netloc, {"no": ",".join(entries)}):
        return True
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return False
    for entry in entries:
        with contextlib.suppress(ValueError):
            if address in ipaddress.ip_network(entry, strict=False):
                return True
    return address.is_loopback or address.is_unspecified


def _trust(environ: Mapping[str, str]) -> ssl.SSLContext:
    """The system's authorities, and those of the first variable that is set."""
    context = ssl.create_default_context()
    # The flags of curl. Since 3.13 Python also demands extensions that `openssl req -x509` does not write.
    context.verify_flags = context.verify_flags & ~ssl.VERIFY_X509_STRICT | ssl.VERIFY_X509_PARTIAL_CHAIN
    if variable := _find_ca_variable(environ):
        path = os.path.expanduser(environ[variable])
        try:
            context.load_verify_locations(*((None, path) if os.path.isdir(path) else (path, None)))
        except OSError as error:
            raise ValueError(f"cannot load certificates from {variable}={path}: {error.strerror}") from None
    return context


def _find_ca_variable(environ: Mapping[str, str]) -> str | None:
    return next((name for name in _CA_VARIABLES if environ.get(name)), None)


def describe_tls_error(error: ssl.SSLError, environ: Mapping[str, str]) -> str:
    """Return OpenSSL's message, and the remedy if the cause has one."""
    code = getattr(error, "verify_code", None)
    if code in _UNKNOWN_ISSUER_CODES:
        return f"{error}; {_describe_unknown_issuer(environ)}"
    if code in _VALIDITY_PERIOD_CODES:
        return f"{error}; check the dates of each certificate in the chain, and this host's clock"
    if code in _NAME_MISMATCH_CODES:
        return f"{error}; the certificate's subjectAltName must list the host in the URL"
    reason = getattr(error, "reason", None)
    if reason in ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE"):
        return f"{error}; the port did not answer with TLS, so its URL may need http://"
    if reason == "TLSV13_ALERT_CERTIFICATE_REQUIRED":
        return f"{error}; the server requires a client certificate, which Observer does not send"
    return str(error)


def _describe_unknown_issuer(environ: Mapping[str, str]) -> str:
    variable = _find_ca_variable(environ) or ("SSL_CERT_FILE" if environ.get("SSL_CERT_FILE") else None)
    if variable is None:
        return "name a private authority's certificate in OBSERVER_CA_BUNDLE"
    path = os.path.expanduser(environ[variable])
    if not os.path.exists(path):
        return f"{variable}={path} does not exist"
    if os.path.isdir(path):
        return f"the issuer is not in {variable}={path}, or that directory needs `openssl rehash`"
    return f"the issuer is not in {variable}={path}, or the server does not send its intermediate certificates"
