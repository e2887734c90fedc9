"""The current name of each kernel that version 1 of the tuning file knows under another."""

VERSION_1_KERNEL_NAMES = {
    "is_marked": "is_flagged",
    "place_selected": "store_selected",
}
