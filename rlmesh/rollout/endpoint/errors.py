"""The errors that a client gets."""

from typing import Any

MAX_TURNS_CODE = "max_turns_exceeded"


class ApiError(Exception):
    """A refusal, with its HTTP status and OpenAI's fields."""

    def __init__(
        self, message: str, status: int = 400, code: str | None = None, param: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.param = param

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        error = {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        return {"error": error}


def invalid_key() -> ApiError:
    message = "The API key is wrong, or its episode has ended. Use this episode's chat.api_key."
    return ApiError(message, 401, "invalid_api_key")
