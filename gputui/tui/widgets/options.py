"""The home screen's list of presets, and a guard against paging a list that has no area."""

from textual.widgets import OptionList

PAGE_ACTIONS = ("page_up", "page_down")


def can_page(options: OptionList) -> bool:
    """Whether a list has any area.

    It has none before its layout, or in a tiny window, and Textual then raises KeyError if it is paged.
    """
    return bool(options.scrollable_content_region)


class PresetList(OptionList):
    """A list that leaves Enter to its screen."""

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return action != "select" and (action not in PAGE_ACTIONS or can_page(self))
