"""A compressed body is read up to a limit, however far it would expand."""

import gzip
import zlib

import pytest
import zstandard

from vrammon.gate import compression

COMPRESSORS = {"gzip": gzip.compress, "deflate": zlib.compress, "ZSTD": zstandard.compress}


@pytest.mark.parametrize("encoding", COMPRESSORS)
def test_the_output_ends_at_the_limit(encoding, monkeypatch):
    monkeypatch.setattr(compression, "MAX_DECOMPRESSED_BYTES", 1000)
    assert compression.decompress(COMPRESSORS[encoding](bytes(1_000_000)), encoding) == bytes(1000)


@pytest.mark.parametrize("encoding", COMPRESSORS)
def test_data_in_another_encoding_is_an_error(encoding):
    with pytest.raises(ValueError, match="is not in"):
        compression.decompress(b'{"model": "m"}', encoding)


def test_zstd_may_come_in_several_frames_that_do_not_state_their_size():
    compressor = zstandard.ZstdCompressor(write_content_size=False)
    data = bytearray(compressor.compress(b'{"model"') + compressor.compress(b': "m"}'))
    assert compression.decompress(data, "zstd") == b'{"model": "m"}'
