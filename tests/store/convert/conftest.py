"""libllama, used directly, is the judge of what the converter writes."""

from contextlib import ExitStack

import llama_cpp.llama_cpp as llama
import numpy as np
import pytest
from gguf import GGUFReader

from tenuto.core.events import ignore
from tenuto.store.convert import convert


class Converted:
    def __init__(self, path):
        self.path = path
        self.model = llama.llama_model_load_from_file(
            bytes(path), llama.llama_model_default_params()
        )
        assert self.model, "libllama refused the file"
        self.vocab = llama.llama_model_get_vocab(self.model)

    def __getitem__(self, key):
        field = GGUFReader(self.path).get_field(key)
        return field and field.contents()

    def tokenize(self, text):
        data, tokens = text.encode(), (llama.llama_token * 1024)()
        return tokens[: llama.llama_tokenize(self.vocab, data, len(data), tokens, 1024, True, True)]

    def ends_answer(self, token):
        return llama.llama_vocab_is_eog(self.vocab, token)

    def logits(self, tokens, context_tokens=256):
        """The logits after the last token, computed in float32 throughout."""
        params = llama.llama_context_default_params()
        params.n_ctx, params.n_threads, params.n_threads_batch = context_tokens, 1, 1
        params.type_k = params.type_v = llama.GGML_TYPE_F32
        params.flash_attn_type = llama.LLAMA_FLASH_ATTN_TYPE_DISABLED
        context = llama.llama_init_from_model(self.model, params)
        ids = (llama.llama_token * len(tokens))(*tokens)
        assert llama.llama_decode(context, llama.llama_batch_get_one(ids, len(ids))) == 0
        shape = (llama.llama_vocab_n_tokens(self.vocab),)
        logits = np.ctypeslib.as_array(llama.llama_get_logits_ith(context, -1), shape).copy()
        llama.llama_free(context)
        return logits

    def quantized_by_llama_cpp(self, file_type):
        params = llama.llama_model_quantize_default_params()
        params.ftype, params.nthread = file_type, 1
        path = self.path.with_suffix(".reference")
        assert llama.llama_model_quantize(bytes(self.path), bytes(path), params) == 0
        return path


@pytest.fixture
def converted(tmp_path_factory):
    """Converts a checkpoint and loads the result."""
    llama.llama_backend_init()
    with ExitStack() as stack:

        def run(checkpoint, quant="F32"):
            target = tmp_path_factory.mktemp("converted") / "model.gguf"
            convert(checkpoint.folder, target, quant, ignore)
            result = Converted(target)
            stack.callback(llama.llama_model_free, result.model)
            return result

        yield run
