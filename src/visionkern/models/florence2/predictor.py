import json
import math
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor

from ...data import saving
from ...data.checkpoint import Checkpoint
from ...data.result import Result
from ...engine.request import Context, Request
from ...engine.settings import SearchSettings
from ..config import Preprocessing, read_preprocessing
from ..frames import Framed, Picture, frame
from ..generative import SAMPLING_OPTIONS, Generative
from ..predictor import Predictor
from ..region import Box, expect_inside, read_region
from ..steps import Decoding, Encoded, Options, Size
from .decoder import Florence2Decoder, Query
from .generation import read_search
from .modules import Florence2
from .processor import image_token, processor_files
from .results import gather
from .tasks import COMMON_NAMES, PROMPTGEN_TASKS, TASKS, Task, find_task, split_tag
from .vocabulary import Vocabulary
from .weights import load_module, native_layout

_STRIDE = 32  # pixels to an image token
_BEAM_OPTIONS = ("num_beams", "length_penalty", "early_stopping", "no_repeat_ngram_size")
_SEARCH_OPTIONS = ("max_new_tokens", "min_new_tokens", *_BEAM_OPTIONS, *SAMPLING_OPTIONS)


@dataclass(frozen=True)
class _Plan:
    task: Task
    texts: list[str]
    queries: list[list[int]]  # a region's four tokens are put in once the image's size is known
    region: Box | None
    search: SearchSettings
    threshold: float
    batch_size: int


class Florence2Predictor(Generative[_Plan, Framed, Tensor, Decoding[None], Query]):
    family = "Florence-2"
    tasks = (*COMMON_NAMES, *TASKS, *PROMPTGEN_TASKS)
    options = ("region", "threshold", *_SEARCH_OPTIONS)
    scores_presence = False  # they rate the coordinates

    module: Florence2

    def __init__(
        self, module: Florence2, vocabulary: Vocabulary, preprocessing: Preprocessing, search: SearchSettings
    ) -> None:
        self.module, self.vocabulary = module, vocabulary
        self.preprocessing, self.search = preprocessing, search
        self._unapplied_sampling: dict[str, object] = {}
        size = preprocessing.size
        self.image_size: Size = (size, size) if isinstance(size, int) else (size["width"], size["height"])
        self.image_tokens(None)

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype) -> Predictor:
        side, lacking = {"height": 768, "width": 768}, {"do_resize": True, "pad_size": None}
        preprocessing = read_preprocessing(checkpoint, side, Image.Resampling.BICUBIC, lacking)
        if not (isinstance(preprocessing.size, dict) and preprocessing.size.get("width")):
            raise checkpoint.error(
                f"its image processor's size is {preprocessing.size!r}, which keeps an image's shape, and "
                f"Florence-2 stretches it; load a copy in which it is like {json.dumps(side)}"
            )
        search, unapplied = read_search(checkpoint)
        module, vocabulary = load_module(checkpoint, device, dtype), Vocabulary.from_checkpoint(checkpoint)
        if vocabulary.locations.stop > (rows := module.config.text.vocab_size):
            raise checkpoint.error(f"the weights embed {rows} tokens, too few for its tokenizer's locations")
        model = cls(module, vocabulary, preprocessing, search)
        model._unapplied_sampling = unapplied
        return model

    def _save(self, folder: Path) -> None:
        search = {name: value for name, value in asdict(self.search).items() if name != "seed"}
        words, (config, tensors) = self.vocabulary, native_layout(self.module)
        marker, marker_id = image_token(words, config.text.vocab_size)
        texts = processor_files(words, marker, self.preprocessing, self.image_size, self.image_tokens(None))
        texts["generation_config.json"] = saving.as_json(
            search | self._unapplied_sampling | {"pad_token_id": words.pad}
        )
        saving.write(folder, tensors, config.to_json() | {"image_token_id": marker_id}, texts)

    def _plan(self, task: str, texts: list[str], options: Options) -> _Plan:
        region = read_region(options.get("region"))
        if task == "detect":
            task, texts = split_tag(texts) or (task, texts)
        found = find_task(task, bool(texts), region is not None)
        search = replace(self.search, **{name: options[name] for name in _SEARCH_OPTIONS if name in options})
        if search.do_sample and self._unapplied_sampling:
            raise ValueError(
                f"this checkpoint samples with {min(self._unapplied_sampling)}, which is not supported; "
                "leave do_sample off, or load a copy without that setting"
            )
        positions = self.module.config.text.max_position_embeddings
        if search.max_new_tokens > positions:
            raise ValueError(
                f"max_new_tokens can be at most {positions} for this model, not {search.max_new_tokens}"
            )

        room = positions - self.image_tokens(options.get("image_size"))
        before, _, after = found.template.partition("{}")
        encode = self.vocabulary.encode
        if region is not None:
            bodies = [encode(before) + [-1] * 4 + encode(after)]
        else:
            tags = task == "generate" or task in PROMPTGEN_TASKS
            bodies = [encode(before + text.strip() + after, tags=tags) for text in texts or [""]]
        queries = [[self.vocabulary.bos, *body, self.vocabulary.eos] for body in bodies]
        if (longest := max(map(len, queries))) > room:
            raise ValueError(
                f"the prompt is too long: it makes {longest} tokens, and the image leaves {room} of "
                f"this model's {positions} positions; shorten it or lower image_size"
            )
        if max(map(max, queries)) >= self.module.config.text.vocab_size:
            raise ValueError(
                "the prompt holds a token that was added to the tokenizer but not to the weights"
            )
        threshold = options.get("threshold", 0.0)
        return _Plan(found, texts, queries, region, search, threshold, options["batch_size"])

    def image_tokens(self, image_size: Size | None) -> int:
        width, height = image_size or self.image_size
        columns, rows = math.ceil(width / _STRIDE), math.ceil(height / _STRIDE)
        config = self.module.config
        side, positions = config.vision.max_position_embeddings, config.text.max_position_embeddings
        if not 1 <= min(columns, rows) <= max(columns, rows) <= side or 1 + columns * rows >= positions:
            raise ValueError(
                f"image_size {width} x {height} does not fit this model: a side is at most "
                f"{side * _STRIDE}, and its squares of {_STRIDE} pixels share {positions} positions "
                "with the prompt"
            )
        return 1 + columns * rows

    def _frame_options(self, size: Size, options: Options) -> Options:
        return {"image_size": options.get("image_size") or self.image_size}

    def _frame(self, image: Picture, options: Options) -> Framed:
        self.image_tokens(image_size := options.get("image_size"))
        return frame(image, [image_size or self.image_size], self.preprocessing.look, self.device).keyed()

    _frame_on_device = _frame

    def _encode(self, framed: Framed) -> Tensor:
        return self._decoder().image_tokens([framed], self._graphs())[0]

    def _decoder(self) -> Florence2Decoder:
        return Florence2Decoder(self.module, self.vocabulary.size)

    def _start(self, source: Framed | Encoded[Tensor], size: Size, plan: _Plan) -> Decoding[None]:
        queries = plan.queries
        if plan.region is not None:
            expect_inside(plan.region, size)
            corners = iter(self.vocabulary.quantizer(torch.tensor(plan.region), size).tolist())
            queries = [[next(corners) if token < 0 else token for token in queries[0]]]
        image = source.features if isinstance(source, Encoded) else source
        seen = self.image_tokens(image.size) if isinstance(image, Framed) else len(image)
        contexts = [Context(Query(image, query), seen + len(query)) for query in queries]
        return self._submit(
            [Request(each, plan.search, batch_size=plan.batch_size) for each in contexts], None
        )

    def _finish(self, output: Decoding[None], size: Size, plan: _Plan) -> Result:
        found = [answer.best for answer in output.answers()]
        return gather(self.vocabulary, plan.task.form, plan.texts, found, size, plan.threshold)
