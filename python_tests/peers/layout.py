"""transformers' PP-DocLayoutV3."""

import transformers

from .random_weights import randomise


def make(folder):
    """Writes a tiny checkpoint, and returns the model."""
    channels = {
        "stem_channels": [3, 8, 8],
        "stage_in_channels": [8, 16, 16, 16],
        "stage_mid_channels": [8] * 4,
    }
    channels |= {"stage_out_channels": [16] * 4, "hidden_sizes": [16] * 4, "stage_num_blocks": [1] * 4}
    backbone = transformers.HGNetV2Config(**channels, stage_numb_of_layers=[1] * 4, out_indices=[1, 2, 3, 4])
    sizes = dict.fromkeys(["encoder_hidden_dim", "encoder_ffn_dim", "d_model", "decoder_ffn_dim"], 16)
    sizes |= {
        "encoder_in_channels": [16] * 3,
        "decoder_in_channels": [16] * 3,
        "x4_feat_dim": 16,
        "num_queries": 12,
    }
    sizes |= {
        "mask_feature_channels": [8, 8],
        "num_prototypes": 4,
        "decoder_layers": 1,
        "global_pointer_head_size": 8,
    }
    config = transformers.PPDocLayoutV3Config(
        backbone_config=backbone, id2label=dict(enumerate(["text", "table"])), **sizes
    )
    detector = transformers.PPDocLayoutV3ForObjectDetection(config).eval()
    randomise(detector).save_pretrained(folder)
    return detector
