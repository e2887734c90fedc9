"""The pixel chain. Start at ``chain``; the rules that every target shares are in ``rules``."""
