"""`data_generators.problem`."""

from tfmgpu.t2t.names.base import Problem, Text2TextProblem

__all__ = ["DatasetSplit", "Problem", "SpaceID", "Text2TextProblem"]


class DatasetSplit:
    TRAIN, EVAL, TEST = "train", "eval", "test"


class SpaceID:
    """Numbers for languages and alphabets. Nothing here reads them."""

    GENERIC, IMAGE_LABEL, EN_CHR, EN_TOK, EN_BPE_TOK, FR_CHR, FR_TOK, DE_CHR = range(8)
    DE_TOK, DE_BPE_TOK, DIGIT_0, DIGIT_1, AUDIO_WAV, AUDIO_SPECTRAL, PARSE_CHR = range(8, 15)
    PARSE_TOK, ZH_TOK, ICE_CHAR, ICE_TOK, ICE_PARSE_TOK, MK_TOK, CS_TOK, CS_CHR = range(15, 23)
    DNA, REAL, IMAGE, PEPTIDE, PY_TOK, CPP_TOK, STROKES, PICKLED_PYTHON = range(23, 31)
