"""O2's track joins on plain lists: a track is a list of legs, and a leg a list of segments."""

import numpy as np


def compute_reference(segments, links, field_ratio=1.0):
    """Return the rows of the table of tracks."""
    features = {row["segment"]: row for row in segments.to_pylist()}
    tracks = {segment: [[segment]] for segment in features}

    def get_feature(segment, name):
        return np.float32(features[segment][name])

    def get_leg_index(segment):
        return next(index for index, leg in enumerate(tracks[segment]) if segment in leg)

    def get_z_range(segment):
        nodes = segment, tracks[segment][get_leg_index(segment)][0]
        return min(get_feature(s, "z_min") for s in nodes), max(get_feature(s, "z_max") for s in nodes)

    def get_leg_offset(a, b):
        longer = a if features[a]["n_clusters"] > features[b]["n_clusters"] else b
        if (
            abs(get_feature(longer, "q_pt")) * np.float32(field_ratio) < 2
            or get_feature(a, "q_pt") * get_feature(b, "q_pt") > 0
        ):
            return 0
        (low_a, high_a), (low_b, high_b) = get_z_range(a), get_z_range(b)
        return 1 if high_b - low_a > high_a - low_b else -1

    for _, a, b in sorted((row.get("round", 0), row["source"], row["target"]) for row in links.to_pylist()):
        if tracks[a] is tracks[b]:
            continue
        target_leg = get_leg_index(a) + get_leg_offset(a, b)
        first, second = dict(enumerate(tracks[a])), dict(enumerate(tracks[b], target_leg - get_leg_index(b)))
        if target_leg not in first:
            first, second = second, first
        joined = [first.get(index, []) + second.get(index, []) for index in sorted(first | second)]
        tracks.update({segment: joined for leg in joined for segment in leg})

    return [
        {
            "segment": s,
            "track": min(map(min, track)),
            "leg": get_leg_index(s),
            "position": track[get_leg_index(s)].index(s),
        }
        for s, track in tracks.items()
    ]
