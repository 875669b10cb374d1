"""A reward's `pattern`: a regular expression from the manifest."""

from nrl_api.errors import UserError, one_line
from nrl_api.spec.rewards import Reward

DEFAULT_TIMEOUT_SECONDS = 5  # Of a built-in reward, for one completion.


class UserPattern:
    """A regular expression with a timeout, since a user's may backtrack without end on what a model writes."""

    def __init__(self, reward: Reward, field: str) -> None:
        import regex

        self._timeout = reward.timeout_seconds or DEFAULT_TIMEOUT_SECONDS
        try:
            self._compiled = regex.compile(reward.pattern, regex.IGNORECASE if reward.ignore_case else 0)
        except (regex.error, RecursionError) as error:
            raise UserError(one_line(f"{field}: its pattern is not a regular expression: {error}; mend it")) from None

    def occurs_in(self, text: str) -> bool:
        return bool(self._compiled.search(text, timeout=self._timeout))

    def last_capture(self, text: str, start: int = 0) -> str | None:
        """Returns the first group that took part in the last match, or all of the match if there is no group.

        It must lie at `start` or later, while the rest of the pattern may match before that.
        """
        for searched, first_index in ((text[start:], 0), (text, start)):
            matches = list(self._compiled.finditer(searched, timeout=self._timeout))
            for group in range(1, self._compiled.groups + 1) or [0]:
                if matches and matches[-1].start(group) >= first_index:
                    return str(matches[-1][group])
        return None
