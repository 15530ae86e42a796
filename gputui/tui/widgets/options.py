"""A list to choose from."""

from textual.widgets import OptionList

PAGE_ACTIONS = ("page_up", "page_down")


def can_page(options: OptionList) -> bool:
    """Textual raises KeyError if a list is paged while it has no area: before its layout, or in a tiny window."""
    return bool(options.scrollable_content_region)


class Options(OptionList):
    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return action not in PAGE_ACTIONS or can_page(self)
