"""What the decoders under lexical constraints share."""

from dataclasses import replace

from pydantic import Field

from alignkit.core.groups import Tokens
from alignkit.decoding.decoder import Completion, Context, Decoder, Request
from alignkit.evaluation.constraints import Clauses, Constraints


class Constrained(Decoder):
    trains = False
    reads = ("constraints", "suffix")

    constraints: Clauses = Field(default_factory=list)
    """Clauses for all rows, after each row's own `constraints`."""

    def clauses(self, request: Request) -> Constraints:
        return Constraints.of(request.row, self.constraints)

    def check_request(self, context: Context, request: Request) -> None:
        self.clauses(request).require_consistent()

    def judged(self, context: Context, request: Request, answer: Tokens) -> Completion:
        completion = self.completion(context, request, answer)
        return replace(completion, columns={"satisfied": list(self.clauses(request).met(completion.text))})


def spellings(context: Context, phrase: str, unspaced: bool = True) -> list[Tokens]:
    """A phrase's usual tokens: as given, after a space; then with a capital, and perhaps without the space."""
    forms = (phrase, phrase[0].upper() + phrase[1:])
    found = [context.continuing(f" {form}") for form in forms] + [
        context.continuing(form, "\n") for form in forms * unspaced
    ]
    return [tokens for tokens in dict.fromkeys(found) if tokens]
