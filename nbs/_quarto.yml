project:
  type: website
  output-dir: _docs
format:
  html:
    css: styles.css
    toc: true
    html-math-method: mathml # needs no script from the network
    grid: {body-width: 1000px}
website:
  title: vlm_hidden_evo
  page-navigation: true
  sidebar:
    style: docked
    search: true
    collapse-level: 1
    contents:
      - index.ipynb
      - {section: Data, contents: "data/*.ipynb"}
      - {section: The model, contents: "model/*.ipynb"}
      - {section: Scoring, contents: "evaluate/*.ipynb"}
      - {section: Training, contents: "train/*.ipynb"}
      - {section: Probes, contents: "probes/*.ipynb"}
      - {section: Interventions, contents: "interventions/*.ipynb"}
      - {section: Reports, contents: "report/*.ipynb"}
      - {section: The study, contents: "study/*.ipynb"}
      - {section: Speed, contents: "speed/*.ipynb"}
      - {section: Experiments, contents: "experiments/*.ipynb"}
      - {section: Plumbing, contents: "0*.ipynb"}
