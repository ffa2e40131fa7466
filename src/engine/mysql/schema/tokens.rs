//! Splits MySQL's statements into tokens, and walks over them.

use super::super::{literal, quote};
use crate::lcr::TableName;

/// The parts of `sql_mode` that change how text is read.
#[derive(Clone, Copy, Default)]
pub struct Quoting {
    pub has_ansi_quotes: bool,
    pub has_no_escapes: bool,
}

impl Quoting {
    pub fn of(mode: &str) -> Self {
        Self {
            has_ansi_quotes: mode.contains("ANSI_QUOTES"),
            has_no_escapes: mode.contains("NO_BACKSLASH_ESCAPES"),
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Sort {
    Word,
    /// A quoted identifier.
    Name,
    Text,
    Sign,
}

#[derive(Clone)]
pub struct Token {
    pub sort: Sort,
    /// Without quotes and escapes.
    pub text: String,
    /// The spaces and comments before it, and the token as it was written.
    pub lead: String,
    pub raw: String,
}

impl Token {
    pub fn is(&self, word: &str) -> bool {
        matches!(self.sort, Sort::Word | Sort::Sign) && self.text.eq_ignore_ascii_case(word)
    }

    /// `words` has spaces between them.
    pub fn is_any(&self, words: &str) -> bool {
        words.split_whitespace().any(|word| self.is(word))
    }

    pub fn is_name(&self) -> bool {
        matches!(self.sort, Sort::Word | Sort::Name)
    }
}

fn is_word(c: char) -> bool {
    c.is_ascii_alphanumeric() || c == '_' || c == '$' || !c.is_ascii()
}

/// The text between the quotes that `sql` starts with, and the length of the whole.
fn quoted(sql: &str, has_escapes: bool) -> (String, usize) {
    let (mut chars, mut text) = (sql.char_indices().peekable(), String::new());
    let mark = chars.next().map_or('\'', |(_, mark)| mark);
    while let Some((at, c)) = chars.next() {
        if c == mark && chars.next_if(|(_, next)| *next == mark).is_none() {
            return (text, at + 1);
        }
        match chars.next_if(|_| c == '\\' && has_escapes).map(|(_, escaped)| escaped) {
            None => text.push(c),
            Some(kept @ ('%' | '_')) => text.extend(['\\', kept]),
            Some(escaped) => {
                let meant = "0bnrtZ".find(escaped).map(|place| char::from(b"\0\x08\n\r\t\x1a"[place]));
                text.push(meant.unwrap_or(escaped));
            }
        }
    }
    (text, sql.len())
}

/// What stands in a comment for certain versions counts: a server that skips it logs a plain comment.
pub fn tokens(sql: &str, quoting: Quoting) -> Vec<Token> {
    let (mut tokens, mut rest, mut lead, mut is_in_version) = (Vec::new(), sql, String::new(), false);
    while let Some(first) = rest.chars().next() {
        let until = |end: &str| rest[1..].find(end).map_or(rest.len(), |at| 1 + at + end.len());
        let version = rest.strip_prefix("/*!").or(rest.strip_prefix("/*M!"));
        if let Some(after) = version.or(rest.strip_prefix("*/").filter(|_| is_in_version)) {
            is_in_version = version.is_some();
            rest = after.trim_start_matches(|c: char| is_in_version && c.is_ascii_digit());
            lead.push(' ');
            continue;
        }
        let is_dashes = rest.strip_prefix("--").is_some_and(|after| !after.starts_with(|c: char| c > ' '));
        let (sort, (text, length)) = match first {
            _ if first == '#' || is_dashes => (None, (String::new(), until("\n"))),
            _ if rest.starts_with("/*") => {
                (None, (String::new(), rest[2..].find("*/").map_or(rest.len(), |at| at + 4)))
            }
            _ if first <= ' ' => (None, (String::new(), 1)),
            '`' => (Some(Sort::Name), quoted(rest, false)),
            '"' if quoting.has_ansi_quotes => (Some(Sort::Name), quoted(rest, false)),
            '"' | '\'' => (Some(Sort::Text), quoted(rest, !quoting.has_no_escapes)),
            _ if is_word(first) => {
                let length = rest.find(|c| !is_word(c)).unwrap_or(rest.len());
                (Some(Sort::Word), (rest[..length].to_owned(), length))
            }
            _ => (Some(Sort::Sign), (first.to_string(), 1)),
        };
        let raw;
        (raw, rest) = rest.split_at(length);
        match sort {
            Some(sort) => {
                tokens.push(Token { sort, text, lead: std::mem::take(&mut lead), raw: raw.to_owned() })
            }
            None => lead.push_str(raw),
        }
    }
    tokens
}

/// The tokens that are not read yet.
#[derive(Clone, Copy)]
pub struct Cursor<'a>(pub &'a [Token]);

impl<'a> Cursor<'a> {
    pub fn is_empty(self) -> bool {
        self.0.is_empty()
    }

    pub fn take(&mut self) -> Option<&'a Token> {
        self.0.split_off_first()
    }

    /// Whether one of `words` comes next.
    pub fn sees(self, words: &str) -> bool {
        self.0.first().is_some_and(|token| token.is_any(words))
    }

    /// Passes over `phrase` if all of it comes next. A `|` in one of its words separates choices.
    pub fn eat(&mut self, phrase: &str) -> bool {
        let mut rest = *self;
        let is_next =
            |choices: &str| rest.take().is_some_and(|token| choices.split('|').any(|word| token.is(word)));
        let is_there = phrase.split(' ').all(is_next);
        *self = if is_there { rest } else { *self };
        is_there
    }

    pub fn name(&mut self) -> Option<String> {
        self.0.first().filter(|token| token.sort != Sort::Sign)?;
        self.take().map(|token| token.text.clone())
    }

    pub fn qualified(&mut self, database: &str) -> Option<TableName> {
        self.eat(".");
        let first = self.name()?;
        Some(if self.eat(".") {
            TableName::new(first, self.name()?)
        } else {
            TableName::new(database, first)
        })
    }

    /// Takes all before the first token outside parentheses that `ends` it.
    pub fn until(&mut self, ends: impl Fn(&Token) -> bool) -> Self {
        let mut depth = 0;
        let length = self.0.iter().position(|token| {
            let is_end = depth == 0 && ends(token);
            depth += i32::from(token.is("(")) - i32::from(token.is(")"));
            is_end
        });
        let taken;
        (taken, self.0) = self.0.split_at(length.unwrap_or(self.0.len()));
        Self(taken)
    }

    /// What stands in the parentheses that come next.
    pub fn group(&mut self) -> Option<Self> {
        self.eat("(").then(|| self.until(|token| token.is(")"))).filter(|_| self.eat(")"))
    }

    /// One token or one group, and all after it up to one of `words`.
    pub fn phrase(&mut self, words: &str) -> Self {
        let all = self.0;
        if self.group().is_none() {
            self.take();
        }
        self.until(|token| token.is_any(words));
        Self(&all[..all.len() - self.0.len()])
    }

    /// The pieces between its commas.
    pub fn items(mut self) -> Vec<Self> {
        let item = || {
            let item = (!self.is_empty()).then(|| self.until(|token| token.is(",")));
            self.take();
            item
        };
        std::iter::from_fn(item).collect()
    }

    pub fn has(self, word: &str) -> bool {
        self.0.iter().any(|token| token.is(word))
    }

    /// As our own sessions read it, without comments.
    pub fn spelled(self) -> String {
        let spell = |token: &Token| {
            let space = if token.lead.is_empty() { "" } else { " " };
            match token.sort {
                Sort::Name => space.to_owned() + &quote(&token.text),
                Sort::Text => space.to_owned() + &literal(&token.text),
                _ => space.to_owned() + &token.text,
            }
        };
        self.0.iter().map(spell).collect::<String>().trim_start().to_owned()
    }

    pub fn as_written(self) -> String {
        self.0.iter().flat_map(|token| [&*token.lead, &token.raw]).collect::<String>().trim_start().to_owned()
    }
}

/// Every word as the table that it would be the name of.
pub fn names_in<'a>(tokens: &'a [Token], database: &'a str) -> impl Iterator<Item = TableName> + 'a {
    tokens.iter().enumerate().filter(|(_, token)| token.is_name()).map(move |(place, token)| {
        TableName::new(
            if place > 1 && tokens[place - 1].is(".") { &tokens[place - 2].text } else { database },
            &token.text,
        )
    })
}

/// Replaces names that are qualified with their database, and bare ones where a table is expected.
pub fn respell(sql: &str, renames: &[(TableName, TableName)]) -> String {
    let tokens = tokens(sql, Quoting::default());
    let (mut respelled, mut place) = (String::new(), 0);
    let names = |place: usize, name: &str| {
        tokens.get(place).is_some_and(|token| token.is_name() && token.text == name)
    };
    let is_dot = |place: usize| tokens.get(place).is_some_and(|token| token.is("."));
    while let Some(token) = tokens.get(place) {
        let whole = renames.iter().find(|(from, _)| {
            names(place, &from.schema) && is_dot(place + 1) && names(place + 2, &from.table)
        });
        let follows = |words| place > 0 && tokens[place - 1].is_any(words);
        let is_table = !follows(".") && (is_dot(place + 1) || follows("FROM JOIN INTO UPDATE TABLE"));
        let bare =
            renames.iter().find(|(from, to)| is_table && names(place, &from.table) && from.table != to.table);
        respelled += &token.lead;
        respelled += &match (whole, bare) {
            (Some((_, to)), _) => super::super::qualified(to),
            (_, Some((_, to))) => quote(&to.table),
            _ => token.raw.clone(),
        };
        place += if whole.is_some() { 3 } else { 1 };
    }
    respelled
}

/// An expression with each name replaced for which `now` has another.
pub fn rename_columns(sql: &str, now: impl Fn(&str) -> Option<String>) -> String {
    let mut words = tokens(sql, Quoting::default());
    for word in words.iter_mut().filter(|word| word.is_name()) {
        if let Some(now) = now(&word.text).filter(|now| !super::same_name(now, &word.text)) {
            (word.sort, word.text) = (Sort::Name, now);
        }
    }
    Cursor(&words).spelled()
}
