"""ZoomLAA, a two-stage detector.

The finder (proposal network) detects aircraft at low resolution. The inspector (refinement network) estimates type and
pose from a full-resolution crop of each proposal.
"""
