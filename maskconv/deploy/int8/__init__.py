"""From a float ONNX file to an int8 one. This package imports onnx, so import it only when it is used."""

from maskconv.deploy.packages import require

require()
