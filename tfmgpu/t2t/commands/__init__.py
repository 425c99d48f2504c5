"""The six commands. Each takes its arguments, or `sys.argv`, and returns an exit status.

They import TensorFlow only to do work.
"""

from tfmgpu.t2t.commands import averaging, decoding, exporting, generating, scoring, training

datagen = generating.COMMAND.main
trainer = training.COMMAND.main
decoder = decoding.COMMAND.main
bleu = scoring.COMMAND.main
avg_all = averaging.COMMAND.main
exporter = exporting.COMMAND.main
