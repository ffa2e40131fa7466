//! Something wrong in a statement, and how it is shown: file, line and the offending words.

use std::fmt;
use std::ops::Range;

use annotate_snippets::{AnnotationKind, Level, Renderer, Snippet};

use super::secrets;

#[derive(Debug, Clone, PartialEq)]
pub struct Mistake {
    /// Byte offsets into the text that was parsed.
    pub span: Range<usize>,
    pub message: String,
}

impl Mistake {
    pub fn new(span: Range<usize>, message: impl Into<String>) -> Self {
        Self { span, message: message.into() }
    }

    /// The message above an excerpt of `text`, with passwords hidden.
    pub fn render(&self, path: &str, text: &str) -> String {
        let text = secrets::blank_out(text);
        let snippet = Snippet::source(text.as_str())
            .path(path)
            .annotation(AnnotationKind::Primary.span(self.span.clone()));
        Renderer::plain().render(&[Level::ERROR.primary_title(self.message.as_str()).element(snippet)])
    }
}

impl fmt::Display for Mistake {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Mistake {}

/// The candidate that `typed` is most likely a slip for, if any is near.
pub fn closest<'a>(typed: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let typed: String = typed.chars().take(64).collect::<String>().to_uppercase();
    let distance = |candidate: &str| match candidate.to_uppercase() {
        candidate if typed.len() >= 3 && candidate.starts_with(&typed) => 1,
        candidate => strsim::damerau_levenshtein(&typed, &candidate),
    };
    let ranked = candidates.into_iter().map(|candidate| (distance(candidate), candidate));
    let (distance, best) = ranked.min_by_key(|(distance, _)| *distance)?;
    (distance <= (typed.len() / 3).clamp(1, 3)).then_some(best)
}
