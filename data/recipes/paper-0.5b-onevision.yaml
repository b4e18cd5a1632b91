# APPROXIMATE: the paper's 0.5B models on LLaVA-OneVision's mixture, part of which was never released.
# The shares are those that Li et al. (2024) published. docs/paper.md says what is missing.
extends: paper-0.5b
pipeline: onevision
video_frames: 32
stage2:
  data:
    - path: $data_root/LLaVA-NeXT-Data/llava_next_raw_format/llava_next_raw_format_processed.json
      sampling_strategy: "first:50%"
    - {path: $data_root/M4-Instruct-Data/m4_instruct_annotations.json}
    - {path: $data_root/LLaVA-Video-178K/0_30_s_academic_v0_1/0_30_s_academic_v0_1_cap_processed.json}
    - {path: $data_root/LLaVA-Video-178K/0_30_s_academic_v0_1/0_30_s_academic_oe_v0_1_qa_processed.json}
    - {path: "$data_root/LLaVA-OneVision-Data/VisualWebInstruct(filtered)"}
    - {path: "$data_root/LLaVA-OneVision-Data/ai2d(gpt4v)"}
    - {path: "$data_root/LLaVA-OneVision-Data/infographic_vqa"}
    - {path: "$data_root/LLaVA-OneVision-Data/infographic(gpt4v)"}
    - {path: "$data_root/LLaVA-OneVision-Data/lrv_chart"}
    - {path: "$data_root/LLaVA-OneVision-Data/vision_flan(filtered)"}
    - {path: "$data_root/LLaVA-OneVision-Data/mathqa"}
    - {path: "$data_root/LLaVA-OneVision-Data/geo3k"}
    - {path: "$data_root/LLaVA-OneVision-Data/sharegpt4o"}
    - {path: "$data_root/LLaVA-OneVision-Data/sharegpt4v(coco)"}
    - {path: "$data_root/LLaVA-OneVision-Data/sharegpt4v(knowledge)"}
    - {path: "$data_root/LLaVA-OneVision-Data/sharegpt4v(llava)"}
    - {path: "$data_root/LLaVA-OneVision-Data/sharegpt4v(sam)"}
    - {path: "$data_root/LLaVA-OneVision-Data/GEOS(MathV360K)"}
    - {path: "$data_root/LLaVA-OneVision-Data/ai2d(cauldron,llava_format)"}
    - {path: "$data_root/LLaVA-OneVision-Data/diagram_image_to_text(cauldron)"}
    - {path: "$data_root/LLaVA-OneVision-Data/allava_instruct_vflan4v", sampling_strategy: "first:30%"}
    - {path: "$data_root/LLaVA-OneVision-Data/allava_instruct_laion4v", sampling_strategy: "first:30%"}
    - {path: "$data_root/LLaVA-OneVision-Data/image_textualization(filtered)", sampling_strategy: "first:20%"}
    - {path: "$data_root/LLaVA-OneVision-Data/magpie_pro(qwen2_72b_st)", sampling_strategy: "end:20%"}
    - {path: "$data_root/LLaVA-OneVision-Data/magpie_pro(l3_80b_st)", sampling_strategy: "end:20%"}
    - {path: "$data_root/LLaVA-OneVision-Data/magpie_pro(l3_80b_mt)", sampling_strategy: "end:20%"}
    - {path: "$data_root/LLaVA-OneVision-Data/mavis_math_metagen", sampling_strategy: "first:10%"}
    - {path: "$data_root/LLaVA-OneVision-Data/mavis_math_rule_geo", sampling_strategy: "first:10%"}
    - {path: "$data_root/LLaVA-OneVision-Data/llavar_gpt4_20k", sampling_strategy: "first:10%"}
    - {path: "$data_root/LLaVA-OneVision-Data/lrv_normal(filtered)", sampling_strategy: "first:10%"}
    - {path: "$data_root/LLaVA-OneVision-Data/textocr(gpt4v)", sampling_strategy: "first:10%"}
    - {path: "$data_root/LLaVA-OneVision-Data/ai2d(internvl)", sampling_strategy: "first:10%"}
    - {path: "$data_root/LLaVA-OneVision-Data/textcaps", sampling_strategy: "first:10%"}
    - {path: "$data_root/LLaVA-OneVision-Data/ureader_cap", sampling_strategy: "first:10%"}
    - {path: "$data_root/LLaVA-OneVision-Data/ureader_ie", sampling_strategy: "first:10%"}
    - {path: "$data_root/LLaVA-OneVision-Data/geo170k(qa)", sampling_strategy: "first:10%"}
    - {path: "$data_root/LLaVA-OneVision-Data/geo170k(align)", sampling_strategy: "first:10%"}
    - {path: "$data_root/LLaVA-OneVision-Data/CLEVR-Math(MathV360K)", sampling_strategy: "first:10%"}
    - {path: "$data_root/LLaVA-OneVision-Data/FigureQA(MathV360K)", sampling_strategy: "first:10%"}
    - {path: "$data_root/LLaVA-OneVision-Data/Geometry3K(MathV360K)", sampling_strategy: "first:10%"}
    - {path: "$data_root/LLaVA-OneVision-Data/GeoQA+(MathV360K)", sampling_strategy: "first:10%"}
    - {path: "$data_root/LLaVA-OneVision-Data/MapQA(MathV360K)", sampling_strategy: "first:10%"}
    - {path: "$data_root/LLaVA-OneVision-Data/Super-CLEVR(MathV360K)", sampling_strategy: "first:10%"}
    - {path: "$data_root/LLaVA-OneVision-Data/TabMWP(MathV360K)", sampling_strategy: "first:10%"}
    - {path: "$data_root/LLaVA-OneVision-Data/UniGeo(MathV360K)", sampling_strategy: "first:10%"}
    - {path: "$data_root/LLaVA-OneVision-Data/VizWiz(MathV360K)", sampling_strategy: "first:10%"}
    - {path: "$data_root/LLaVA-OneVision-Data/chart2text(cauldron)", sampling_strategy: "first:10%"}
    - {path: "$data_root/LLaVA-OneVision-Data/chartqa(cauldron,llava_format)", sampling_strategy: "first:10%"}
    - {path: "$data_root/LLaVA-OneVision-Data/hateful_memes(cauldron,llava_format)", sampling_strategy: "first:10%"}
    - {path: "$data_root/LLaVA-OneVision-Data/hitab(cauldron,llava_format)", sampling_strategy: "first:10%"}
    - {path: "$data_root/LLaVA-OneVision-Data/iam(cauldron)", sampling_strategy: "first:10%"}
    - {path: "$data_root/LLaVA-OneVision-Data/infographic_vqa_llava_format", sampling_strategy: "first:10%"}
    - {path: "$data_root/LLaVA-OneVision-Data/intergps(cauldron,llava_format)", sampling_strategy: "first:10%"}
    - {path: "$data_root/LLaVA-OneVision-Data/mapqa(cauldron,llava_format)", sampling_strategy: "first:10%"}
    - {path: "$data_root/LLaVA-OneVision-Data/rendered_text(cauldron)", sampling_strategy: "first:10%"}
    - {path: "$data_root/LLaVA-OneVision-Data/robut_sqa(cauldron)", sampling_strategy: "first:10%"}
    - {path: "$data_root/LLaVA-OneVision-Data/robut_wikisql(cauldron)", sampling_strategy: "first:10%"}
    - {path: "$data_root/LLaVA-OneVision-Data/screen2words(cauldron)", sampling_strategy: "first:10%"}
    - {path: "$data_root/LLaVA-OneVision-Data/st_vqa(cauldron,llava_format)", sampling_strategy: "first:10%"}
    - {path: "$data_root/LLaVA-OneVision-Data/visual7w(cauldron,llava_format)", sampling_strategy: "first:10%"}
    - {path: "$data_root/LLaVA-OneVision-Data/visualmrc(cauldron)", sampling_strategy: "first:10%"}
    - {path: "$data_root/LLaVA-OneVision-Data/vqarad(cauldron,llava_format)", sampling_strategy: "first:10%"}
    - {path: "$data_root/LLaVA-OneVision-Data/vsr(cauldron,llava_format)", sampling_strategy: "first:10%"}
    - {path: "$data_root/LLaVA-OneVision-Data/vistext(cauldron)", sampling_strategy: "first:10%"}
    - {path: "$data_root/LLaVA-OneVision-Data/websight(cauldron)", sampling_strategy: "first:10%"}
    - {path: "$data_root/LLaVA-OneVision-Data/IconQA(MathV360K)", sampling_strategy: "first:5%"}
    - {path: "$data_root/LLaVA-OneVision-Data/tabmwp(cauldron)", sampling_strategy: "first:5%"}
    - {path: "$data_root/LLaVA-OneVision-Data/tallyqa(cauldron,llava_format)", sampling_strategy: "first:5%"}
    - {path: "$data_root/LLaVA-OneVision-Data/tqa(cauldron,llava_format)", sampling_strategy: "first:5%"}
    - {path: "$data_root/LLaVA-OneVision-Data/PMC-VQA(MathV360K)", sampling_strategy: "first:1%"}
