"""An open-addressing hash table of rows, keyed by up to three integer columns that compare modulo 2**64."""

import secrets
from typing import NamedTuple

import numpy as np

from hitmill.kernels.language import ZEROS, Array, Column, Number, at, atomic_cas, device_function, kernel
from hitmill.kernels.targets.base import INDEX, Target

NONE = -1
MULTIPLIER = np.uint64(secrets.randbits(64) | 1)
"""Random, so that no set of keys is always slow. Kernels take it as an argument, as their code is cached."""


class Keys(NamedTuple):
    a: Column
    b: Column = ZEROS
    c: Column = ZEROS


class HashTable(NamedTuple):
    keys: Keys
    slots: Array
    """A row of ``keys`` or ``NONE``, with linear probing."""
    last_slot: int
    multiplier: np.uint64


@device_function
def _mix_bits(value: Number, multiplier: np.uint64) -> Number:
    product = np.uint64(value) * multiplier
    return product ^ (product >> np.uint64(32))


@device_function
def hash_integer(value: Number, multiplier: np.uint64) -> Number:
    """Return a 32-bit multiplicative hash of ``value``."""
    return np.int64((_mix_bits(value, multiplier) * multiplier) >> np.uint64(32))


@device_function
def hash_key(keys: Keys, i: int, multiplier: np.uint64) -> Number:
    """Return a 32-bit hash of row ``i``."""
    mixed = _mix_bits(np.uint64(at(keys.b, i)) + _mix_bits(at(keys.c, i), multiplier), multiplier)
    return hash_integer(np.uint64(at(keys.a, i)) + mixed, multiplier)


@device_function
def has_equal_keys(keys: Keys, i: Number, other_keys: Keys, j: Number) -> Number:
    return (
        (np.uint64(at(keys.a, i)) == np.uint64(at(other_keys.a, j)))
        & (np.uint64(at(keys.b, i)) == np.uint64(at(other_keys.b, j)))
        & (np.uint64(at(keys.c, i)) == np.uint64(at(other_keys.c, j)))
    )


@device_function
def find_row(table: HashTable, keys: Keys, i: int) -> Number:
    """Return the table's row that equals row ``i`` of ``keys``, or ``NONE``."""
    slot = hash_key(keys, i, table.multiplier) & table.last_slot
    while table.slots[slot] != NONE and not has_equal_keys(table.keys, table.slots[slot], keys, i):
        slot = (slot + 1) & table.last_slot
    return np.int64(table.slots[slot])


@device_function
def _claim_slot(slots: Array, slot: Number, row: int) -> Number:
    """Return the row in the slot, which is ``row`` if the slot was free."""
    occupant = slots[slot]
    if occupant == NONE:  # A slot changes once, so a GPU's threads need not queue for a taken one.
        occupant = atomic_cas(slots, slot, NONE, row)
    return np.int64(row) if occupant == NONE else np.int64(occupant)


@device_function
def insert_row(table: HashTable, row: int) -> Number:
    """Insert ``row`` unless its key is present, and return the row that represents the key."""
    slot = hash_key(table.keys, row, table.multiplier) & table.last_slot
    representative = _claim_slot(table.slots, slot, row)
    while not has_equal_keys(table.keys, representative, table.keys, row):
        slot = (slot + 1) & table.last_slot
        representative = _claim_slot(table.slots, slot, row)
    return representative


@kernel
def insert_key(row: int, table: HashTable, representatives: Array) -> None:
    representatives[row] = insert_row(table, row)


@kernel
def find_repeated_key(row: int, representatives: Array, has_repeat: Array) -> None:
    if representatives[row] != row:
        has_repeat[0] = True


def create_hash_table(target: Target, keys: Keys, row_count: int, min_slots: int = 0) -> HashTable:
    """Return an empty table for up to ``row_count`` rows of ``keys``, with more than ``min_slots`` slots."""
    slot_count = min(1 << max(3 * row_count // 2, min_slots).bit_length(), 2**32)
    return HashTable(keys, target.full(slot_count, NONE, INDEX), slot_count - 1, MULTIPLIER)


def build_hash_table(
    target: Target, keys: Keys, row_count: int, min_slots: int = 0
) -> tuple[HashTable, Array]:
    """Return the table of all rows, and the representative of each row's key: on a CPU, its first row."""
    table, representatives = (
        create_hash_table(target, keys, row_count, min_slots),
        target.empty(row_count, INDEX),
    )
    target.launch(insert_key, row_count, table, representatives)
    return table, representatives
