"""Which texts are URLs, and which of those we can use. Nothing here makes a request."""

import re
from typing import NamedTuple
from urllib.parse import unquote

from hf_clm.errors import missing_package


class Service(NamedTuple):
    protocol: str  # fsspec's name for it
    package: str
    install: str
    credentials_advice: str


class HubPlace(NamedTuple):
    """A path in a repository on the hub."""

    kind: str  # model, dataset or space
    name: str
    revision: str | None
    path: str  # empty, or with a slash at its start

    @property
    def key(self) -> str:
        """As in a run's identity."""
        return f"{self.kind} {self.name}@{self.revision or 'main'}"

    def at(self, commit: str) -> str:
        folder = "" if self.kind == "model" else f"{self.kind}s/"
        return f"{folder}{self.name}@{commit}{self.path}"


S3 = Service(
    protocol="s3",
    package="s3fs",
    install="pip install 'hf-clm[s3]'",
    credentials_advice=(
        "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE, to an account that has access. "
        "For a public bucket, set FSSPEC_S3='{\"anon\": true}'."
    ),
)
GCS = Service(
    protocol="gs",
    package="gcsfs",
    install="pip install 'hf-clm[gcs]'",
    credentials_advice=(
        "Run `gcloud auth application-default login`, or set GOOGLE_APPLICATION_CREDENTIALS, "
        "for an account that has access."
    ),
)
HUB = Service(
    protocol="hf",
    package="huggingface_hub",
    install="pip install huggingface_hub",
    credentials_advice="Run `hf auth login`, or set HF_TOKEN, for an account that has access.",
)
_SERVICES = {"s3": S3, "gs": GCS, "gcs": GCS, "hf": HUB}

_URL = re.compile(r"[A-Za-z][\w+.:-]*://")
# A password may hold a slash, so a colon in the bucket's place counts too, if an @ follows.
_USER = re.compile(r"://([^/]*@|[^/]*:.*@)")
_QUERY = re.compile(r"\?[\w.%-]+=")  # A ? alone is a glob's.
_CREDENTIALS_IN_TEXT = re.compile(r"""(?<=://)[^/\s'"]*(:(?!\d+/)[^\s'"]*)?@|\?[\w.%-]+=[^\s'"]*""")
_HUB_PLACE = re.compile(
    r"hf://((?P<kind>model|dataset|space)s/)?(?!(models|datasets|spaces|buckets)/)(?P<name>[\w.-]+/[\w.-]+)"
    r"(@(?P<revision>refs/convert/[\w-]+|refs/pr/\d+|[^/]+))?(?P<path>/.*|)"
)
_HUB_BUCKET = re.compile(r"hf://buckets/[\w.-]+/[\w.-]+(/.*)?")


def is_url(path: object) -> bool:
    return isinstance(path, str) and _URL.match(path) is not None


def carries_credentials(url: str) -> bool:
    return bool(_USER.search(url) or _QUERY.search(url))


def without_credentials(text: str) -> str:
    """The text, with the user, the password and the query taken out of each URL in it."""
    return _CREDENTIALS_IN_TEXT.sub("", text)


def problem_with(url: str) -> str | None:
    """Why the URL cannot be used, with the fix. It repeats no URL that may hold a secret."""
    scheme, _, rest = url.partition("://")
    service = _SERVICES.get(scheme)
    if carries_credentials(url):
        advice = service.credentials_advice if service else "Use an s3://, gs:// or hf:// URL."
        return (
            "a URL has a user name, a password or a query in it, and would be stored with the run. "
            f"Remove that part. {advice}"
        )
    if service is None:
        return (
            f"{scheme}:// URLs are not read, only s3://, gs:// and hf://. "
            "Download the file, or use dataset_name for a hub data set."
        )
    if service is HUB and not is_on_a_server(url):
        return f"{url} names no repository. Write it as hf://datasets/OWNER/NAME/PATH, or with NAME@REVISION."
    if not re.fullmatch(r"[\w.-]+", rest.partition("/")[0]):
        return f"{url} names no bucket. Write it as {scheme}://BUCKET/PATH."
    missing = missing_package(service.package, needed_by=url, install=service.install)
    return missing[0] if missing else None


def hub_place(url: str) -> HubPlace | None:
    """None for a URL of another service, and for a bucket on the hub, which has no revisions."""
    match = _HUB_PLACE.fullmatch(url)
    if match is None:
        return None
    revision = unquote(match["revision"]) if match["revision"] else None
    return HubPlace(kind=match["kind"] or "model", name=match["name"], revision=revision, path=match["path"])


def is_on_a_server(url: str) -> bool:
    """False for what lies above a repository, such as hf://datasets."""
    return service_of(url) is not HUB or bool(hub_place(url) or _HUB_BUCKET.fullmatch(url))


def service_of(url: str) -> Service:
    return _SERVICES[url.partition("://")[0]]
