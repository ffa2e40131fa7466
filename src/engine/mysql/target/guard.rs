//! MySQL cannot suppress triggers, so those that we create look at a variable that our sessions set.

use super::super::schema::{Cursor, Quoting, tokens};

pub const GUARD: &str = "IF @redotrail_applying IS NULL THEN";
const GUARD_END: &str = "; END IF";

/// `text` is a trigger's, from FOR EACH ROW on.
pub fn with_guard(text: &str, quoting: Quoting) -> String {
    let tokens = tokens(text, quoting);
    let mut body = Cursor(&tokens);
    body.eat("FOR EACH ROW");
    if body.eat("FOLLOWS|PRECEDES") {
        body.take();
    }
    let head = Cursor(&tokens[..tokens.len() - body.0.len()]);
    format!(
        "{} {GUARD} {}{GUARD_END}",
        head.as_written(),
        without_guard(&body.as_written()).trim_end_matches(';')
    )
}

pub fn without_guard(text: &str) -> String {
    let parts = text.strip_suffix(GUARD_END).and_then(|text| text.split_once(GUARD));
    parts.map_or(text.to_owned(), |(head, body)| head.to_owned() + body.trim_start())
}
