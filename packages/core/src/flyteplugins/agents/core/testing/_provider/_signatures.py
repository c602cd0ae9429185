"""Signatures that any provider instance can check, with no state."""

import base64
import hmac

from ._transcript import Transcript

# Not UTF-8, and different in the two base64 alphabets, so careless storage damages it.
_PREFIX = b"\xff\xfe\xfb\xef\xbe\x80"
_MAC_SIZE = 16
# SDKs send these for a signature that they lack. Gemini lets them pass, which here would hide that one was lost.
_PLACEHOLDERS = {
    form
    for word in (b"skip_thought_signature_validator", b"context_engineering_is_the_way_to_go")
    for form in (word.decode(), base64.b64encode(word).decode())
}


def _seal(payload: bytes) -> bytes:
    return _PREFIX + payload + hmac.digest(b"scripted provider", payload, "sha256")[:_MAC_SIZE]


def sign(text: str) -> str:
    return base64.b64encode(_seal(text.encode())).decode()


def verify(signature: str) -> str | None:
    """The text that was signed, or `None` if the signature is not genuine."""
    standard = signature.replace("-", "+").replace("_", "/")
    try:
        sealed = base64.b64decode(standard + "=" * (-len(standard) % 4), validate=True)
    except ValueError:
        return None
    payload = sealed[len(_PREFIX) : -_MAC_SIZE]
    return payload.decode() if sealed == _seal(payload) else None


def check_thought_signature(transcript: Transcript, name: str, signature: str | None, *, first: bool) -> None:
    """Gemini's rule: the first of parallel calls is signed, and no other."""
    if not signature or signature in _PLACEHOLDERS:
        if first:
            transcript.unsigned(name)
    elif not first:
        transcript.refuse(f"Function call {name!r} has a thought_signature, but is not the first of its turn.")
    elif verify(signature) is None:
        transcript.refuse(f"Function call {name!r} has a corrupted thought_signature.")
