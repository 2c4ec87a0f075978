"""LlamaIndex answers from your notes, with all three models in this process. Needs `llamaindex`."""

import argparse

from llama_index.core import VectorStoreIndex
from llama_index.core.embeddings import BaseEmbedding
from llama_index.core.schema import TextNode

import tenuto
from tenuto.integrations.llamaindex import Tenuto, TenutoRerank

NOTES = [
    "The spare key to the shed hangs behind the kitchen clock.",
    "The boiler was serviced in March, and the next service is due in a year.",
    "Our cat is called Biscuit. She eats twice a day, and must not have milk.",
    "Glass and paper are collected on Thursday mornings.",
]
QUESTION = "What is the name of our pet?"


class Embedding(BaseEmbedding):
    embedder: tenuto.Embedder

    def _get_text_embedding(self, text):
        return self.embedder.embed(text).vectors[0].tolist()

    def _get_query_embedding(self, query):
        return self._get_text_embedding(query)

    async def _aget_query_embedding(self, query):
        return self._get_text_embedding(query)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", nargs="?", default="smollm2:360m")
options = parser.parse_args()

llm = Tenuto(model_path=options.model, temperature=0, max_new_tokens=40)
with tenuto.load_embedder("sentence-transformers/all-MiniLM-L6-v2") as embedder:
    nodes = [TextNode(text=note) for note in NOTES]
    index = VectorStoreIndex(nodes, embed_model=Embedding(embedder=embedder))
    # Vectors find the likely notes quickly. The reranker then reads each beside the question.
    reranker = TenutoRerank(top_n=1)
    engine = index.as_query_engine(llm, similarity_top_k=3, node_postprocessors=[reranker])
    response = engine.query(QUESTION)
reranker.close()
llm.close()

print("Question:", QUESTION)
print("Note:    ", response.source_nodes[0].text)
print("Answer:  ", response)
