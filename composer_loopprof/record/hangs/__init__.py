"""What a rank that stands still says about itself. None of this runs while its loop moves."""
