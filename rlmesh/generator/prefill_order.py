"""Order a step's chunks into forward passes, where some start from states that others compute."""

from collections.abc import Sequence
from math import ceil

from rlmesh.generator.types import Chunk


def forward_passes(chunks: Sequence[Chunk], page_size: int) -> list[list[int]]:
    """Return the indices of the chunks in each forward pass. A chunk needs only earlier chunks.

    A state can be read in the pass after the one that writes it. A page can be read in the same
    pass, because a layer writes all its keys before it attends.
    """
    passes: list[list[int]] = []
    first_pass_with_state: dict[int, int] = {}  # by slot
    first_pass_with_page: list[dict[int, int]] = [{} for _ in chunks[0].page_tables]
    for index, chunk in enumerate(chunks):
        first_page = chunk.start // page_size
        end_page = ceil((chunk.start + len(chunk.tokens)) / page_size)
        tables = list(zip(chunk.page_tables, first_pass_with_page, strict=True))
        number = first_pass_with_state.get(chunk.state_source, 0)
        for pages, written in tables:
            for page in written.keys() & pages[:first_page]:
                number = max(number, written[page])

        first_pass_with_state[chunk.state_destination] = number + 1
        for pages, written in tables:
            written.update(dict.fromkeys(pages[first_page:end_page], number))
        if number == len(passes):
            passes.append([])
        passes[number].append(index)
    return passes
