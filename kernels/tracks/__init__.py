"""The track merger's resolve step: from segments and the links between them to tracks and their legs.

``stages`` runs it, ``ids`` finds a segment by its id, ``link_order`` sorts the links of each component and
``joins`` has the rules.
"""
