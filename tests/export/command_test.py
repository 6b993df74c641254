"""The command's own behaviour, and the manual's example."""

import json
import os
import re
import shutil
import subprocess
import sys
import unittest

import numpy as np
from PIL import Image
from support import COMMAND, SOURCE, ExportTest, metadata

RUN = SOURCE / "tests/release/pictures/run"


class Command(ExportTest):
    def test_it_says_what_the_metadata_says(self) -> None:
        file = self.root / "new folder" / "model.onnx"
        text = self.call("export", RUN, "--out", file)
        first = file.read_bytes()
        report = json.loads(self.call("export", RUN, "--out", file, "--json"))
        self.assertEqual(file.read_bytes(), first)
        self.assertEqual(report["input"], {"name": "image", "shape": ["N", "3", "H", "W"]})
        self.assertEqual(report["left_to_caller"], metadata(self.export(RUN))["left_to_caller"])
        self.assertIn("tiles", text)
        for line in report["left_to_caller"]:
            self.assertIn(line, text)

    def test_wrong_arguments_change_nothing(self) -> None:
        model = shutil.copy(RUN / "model.safetensors", self.root)
        out = self.root / "model.onnx"
        self.assertIn("ends in .onnx", self.call("export", model, "--out", model, status=2))
        self.assertIn("--source-type", self.call("export", model, "--out", out, "--source-type", "rgb", status=2))
        self.assertIn("absent", self.call("export", self.root / "absent", "--out", out, status=2))
        self.assertEqual(os.listdir(self.root), ["model.safetensors"])

    def test_without_the_module_it_says_what_to_install(self) -> None:
        for library in COMMAND.parent.glob("libtapeline_*.so.*"):
            shutil.copy(library, self.root, follow_symlinks=False)
        done = subprocess.run(
            [COMMAND, "export", RUN, "--out", self.root / "model.onnx"],
            env={**os.environ, "LD_LIBRARY_PATH": str(self.root)},
            capture_output=True,
            text=True,
        )
        self.assertEqual(done.returncode, 2)
        self.assertIn("libonnx-dev", done.stderr)

    def test_only_the_module_links_onnx(self) -> None:
        self.assertNotRegex(subprocess.check_output(["ldd", COMMAND], text=True), r"lib(onnx|protobuf)")

    def test_the_manuals_example_writes_the_mask_of_predict(self) -> None:
        (example,) = re.findall(r"```python\n(.*?)```", (SOURCE / "docs/export.md").read_text(), re.DOTALL)
        image = shutil.copy(RUN.parent / "images/0.png", self.root / "image.png")
        self.call("export", RUN, "--out", self.root / "model.onnx")
        subprocess.run([sys.executable, "-c", example], cwd=self.root, check=True)
        self.call("predict", RUN, image, "--out", self.root / "masks")
        expected = np.asarray(Image.open(self.root / "masks/image.png"))
        self.assertGreater(len(np.unique(expected)), 1)
        np.testing.assert_array_equal(np.asarray(Image.open(self.root / "mask.png")), expected)


if __name__ == "__main__":
    unittest.main()
