#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod bounds;
mod differential;
mod generator;
mod language;
mod partial;

use hostel_tuned::{Node, Problem, Profiles, Rendered, render};

fn profiles(texts: &[(&str, &str)]) -> Profiles {
    texts
        .iter()
        .map(|(name, text)| (name.to_string(), text.to_string()))
        .collect()
}

/// Evaluates one text as the profile `p`.
fn render_text(text: &str, node: &dyn Node) -> Result<Rendered, Problem> {
    render("p", &profiles(&[("p", text)]), node)
}
