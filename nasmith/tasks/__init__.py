"""Everything that differs between classification, detection and segmentation."""
