"""A plugin's model either gives what `predict` gives at any size, or is refused. plugin.cpp has the cases."""

import unittest
from pathlib import Path

from support import PICTURES, VOLUMES, ExportTest, noise

EXPORTED = [
    "primitives",
    "whole_numbers",
    "views",
    "numbers_from_sizes",
    "odd_sizes",
    "resizing",
    "windows",
    "reductions",
    "indexing",
    "newer_windows",
    "attention",
    "activations",
    "einsum_and_parts",
    "warping",
    "composition",
    "taken_name",
]
REFUSED = {
    "kernel": "the op 'copy_kernel' has no ONNX form",
    "random": "the op 'uniform' has no ONNX form",
    "in_place": "'copy' writes into a tensor in place",
    "out": "'relu' writes into a tensor in place",
    "reads_values": "reads a tensor's values",
    "table_by_hand": "fills a tensor with other values",
    "branch_on_size": "makes other calls",
    "branch_on_batch": "makes other calls",
    "capped_size": "the op 'div' takes a number that follows the input's size",
    "logarithm_of_size": "the op 'mul' takes a number that follows the input's size",
    "window_from_size": "the op 'avg_pool' has a window that follows the input's size",
    "option_from_size": "the op 'leaky_relu' has another formula",
    "fixed_size": "any size that is a multiple of its total_stride()",
    "mixes_batch": "depends on the other images in the batch",
    "batch_statistics": "depends on the other images in the batch",
    "half_precision": "gives float16",
    "antialias": "the op 'upsample' has no ONNX form with the option 'antialias'",
}


class Plugins(ExportTest):
    def train_case(self, name: str) -> Path:
        return self.train([noise(1, (16, 16))], "train.steps=1", model={"type": "case", "name": name})

    def test_sizes_stay_open(self) -> None:
        # Export records none of these sizes.
        images = [noise(1, size) for size in [(11, 18), (82, 7), (9, 201)]]
        for name in EXPORTED:
            with self.subTest(name):
                self.assert_agrees(self.train_case(name), images, tolerance=5e-5)

    def test_the_example_with_attention(self) -> None:
        for sizes in [PICTURES, VOLUMES]:
            run = self.train([noise(1, sizes[0])], model={"type": "convnext_unet", "channels": [4, 8]})
            self.assert_agrees(run, [noise(1, size) for size in sizes])

    def test_the_rest_is_refused(self) -> None:
        for name, reason in REFUSED.items():
            with self.subTest(name):
                self.assertIn(reason, self.refusal(self.train_case(name)))


if __name__ == "__main__":
    unittest.main()
