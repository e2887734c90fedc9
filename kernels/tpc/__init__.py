"""The TPC chain: peak finding, noise suppression, deconvolution and cluster moments.

``stages`` runs the chain. ``digit_encoding`` packs each digit into one integer, and ``sorting`` sorts those.
``peak_finding`` has the rules, which read a digit's neighbours through ``window``. ``dense_cpu`` and
``sparse_gpu`` apply the rules on each kind of target, and ``clusters`` computes the output columns.
"""
