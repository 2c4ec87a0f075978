"""URLs without their credentials, for all that is stored or shown.

    https://name:secret@host/m.gguf?token=t   becomes   https://host/m.gguf
    https://host/download?file=Zx81           becomes   https://host/download#query-3f9a1c07be52

Any parameter may be a secret, but it may also choose the file. So a digest takes its place, and two
files never pass for one.
"""

import hashlib
import re

_URL = re.compile(r"(?<![a-z])[a-z][a-z0-9]{1,15}://[^\s\"]+", re.IGNORECASE)
# The second form has a password with a /, ? or # that was not escaped.
_LOGIN = re.compile(r"[^/?#]*@|[^/?#:\[]*:(?!\d*(?:[/?#]|$)).*@", re.DOTALL)
_SWITCH = re.compile(r"(?:download|dl|raw|inline)=(?:0|1|true|false)", re.IGNORECASE)
_SIGNATURE = re.compile(
    r"(?:x-amz-[\w-]+|x-goog-[\w-]+|[\w-]*(?:token|signature|secret|password|api_?key)"
    r"|sig|s[etp]|expires|policy|key-pair-id|awsaccesskeyid)=",
    re.IGNORECASE,
)
_DIGEST = re.compile(r"query-[0-9a-f]{12}")


def public(text: str) -> str:
    """A URL without its credentials. Text that is no URL, such as a model's name, is unchanged."""
    scheme, separator, rest = text.partition("://")
    if not separator:
        return text
    if login := _LOGIN.match(rest):
        rest = rest[login.end() :]
    rest, _, fragment = rest.partition("#")
    place, _, query = rest.partition("?")
    parameters = list(filter(None, query.split("&")))
    switches = "&".join(filter(_SWITCH.fullmatch, parameters))
    hidden = [one for one in parameters if not _SWITCH.fullmatch(one)]
    if place.lower().endswith(".gguf"):  # the path names the file, whoever signs for it
        hidden = [one for one in hidden if not _SIGNATURE.match(one)]
    if hidden:
        digest = hashlib.sha256("&".join(hidden).encode(errors="replace")).hexdigest()
        fragment = f"query-{digest[:12]}"
    ending = f"#{fragment}" if _DIGEST.fullmatch(fragment) else ""
    return f"{scheme}://{place}{'?' * bool(switches)}{switches}{ending}"


def lacks_query(url: str) -> bool:
    """Whether `public` has taken from it what may be needed to find the file."""
    return bool(_DIGEST.fullmatch(url.partition("#")[2]))


def all_public(text: str) -> str:
    """`text` with each URL in it made `public`."""
    return _URL.sub(lambda url: public(url[0]), text)
