"""Image classification: finding and decoding files, the store, augmentation and batches."""
