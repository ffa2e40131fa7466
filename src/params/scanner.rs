//! Reads the pieces of a statement. The caller says what it expects next, because the same
//! characters mean different things in a keyword, a URL and a table name.

use std::ops::Range;

use super::Mistake;

#[derive(Clone)]
pub struct Scanner<'a> {
    text: &'a str,
    at: usize,
    /// The statement runs to a semicolon, over any number of lines.
    pub spans_lines: bool,
}

impl<'a> Scanner<'a> {
    pub fn new(text: &'a str) -> Self {
        Self { text, at: 0, spans_lines: false }
    }

    pub fn offset(&self) -> usize {
        self.at
    }

    pub fn rest(&self) -> &'a str {
        &self.text[self.at..]
    }

    pub fn slice(&self, span: Range<usize>) -> &'a str {
        self.text.get(span).unwrap_or_default()
    }

    pub fn peek(&self) -> Option<char> {
        self.rest().chars().next()
    }

    pub fn eat(&mut self, expected: char) -> bool {
        let found = self.peek() == Some(expected);
        self.at += if found { expected.len_utf8() } else { 0 };
        found
    }

    pub fn take_while(&mut self, wanted: impl Fn(char) -> bool) -> &'a str {
        let rest = self.rest();
        let taken = &rest[..rest.find(|c| !wanted(c)).unwrap_or(rest.len())];
        self.at += taken.len();
        taken
    }

    pub fn rest_of_line(&mut self) -> &'a str {
        self.take_while(|c| c != '\n')
    }

    /// Passes over spaces, comments and `&` at the end of a line.
    pub fn skip_blank(&mut self) {
        loop {
            let spans_lines = self.spans_lines;
            self.take_while(|c| c.is_whitespace() && (spans_lines || c != '\n'));
            if self.rest().starts_with("--") {
                self.rest_of_line();
            } else if self.rest().strip_prefix('&').is_some_and(ends_line) {
                self.rest_of_line();
                self.eat('\n');
            } else {
                return;
            }
        }
    }

    /// Also passes over commas, which are optional everywhere.
    pub fn skip_separators(&mut self) {
        self.skip_blank();
        while self.eat(',') {
            self.skip_blank();
        }
    }

    /// Passes over separators, and tells whether the statement is over.
    pub fn at_end(&mut self) -> bool {
        self.skip_separators();
        matches!(self.peek(), None | Some('\n' | ';'))
    }

    /// Passes over whatever is left of the statement.
    pub fn skip_statement(&mut self) {
        while !self.at_end() {
            if !matches!(self.quoted(), Ok(Some(_))) && self.keyword().is_empty() {
                self.at += self.peek().filter(|c| *c != '\n').map_or(0, char::len_utf8);
            }
        }
    }

    /// Moves to the start of the next statement; `false` at the end of the text.
    pub fn next_statement(&mut self) -> bool {
        self.spans_lines = true;
        while self.at_end() && self.eat(';') {}
        self.spans_lines = false;
        self.peek().is_some()
    }

    pub fn keyword(&mut self) -> &'a str {
        self.take_while(|c| c.is_alphanumeric() || c == '_')
    }

    /// Text in single or double quotes, in which a doubled quote stands for one.
    pub fn quoted(&mut self) -> Result<Option<String>, Mistake> {
        let start = self.at;
        let Some(quote) = ['\'', '"'].into_iter().find(|quote| self.eat(*quote)) else { return Ok(None) };
        let mut text = String::new();
        loop {
            text.push_str(self.take_while(|c| c != quote && c != '\n'));
            if !self.eat(quote) {
                return Err(Mistake::new(start..self.at, format!("the closing {quote} is missing")));
            }
            if !self.eat(quote) {
                return Ok(Some(text));
            }
            text.push(quote);
        }
    }

    /// A quoted or bare value. A bare one runs to white space and may hold punctuation, as URLs and
    /// passwords do; a comma ends it only if nothing or an option follows.
    pub fn value(&mut self, is_option: impl Fn(&str) -> bool) -> Result<String, Mistake> {
        if let Some(text) = self.quoted()? {
            return Ok(text);
        }
        let run = self.clone().take_while(|c| !c.is_whitespace());
        let ends_value = |&(at, mark): &(usize, &str)| {
            let after = run[at + 1..].trim_start_matches([',', ';', '&']);
            after.is_empty()
                || after.starts_with("--")
                || mark == "," && is_option(Scanner::new(after).keyword())
        };
        let length = run.match_indices([',', ';']).find(ends_value).map_or(run.len(), |(at, _)| at);
        self.at += length;
        Ok(run[..length].to_owned())
    }

    /// From `start` to here, or the next word if nothing was read.
    pub fn span_from(&self, start: usize) -> Range<usize> {
        match self.at > start {
            true => start..self.at,
            false => start..start + self.clone().take_while(|c| !c.is_whitespace()).len(),
        }
    }
}

fn ends_line(text: &str) -> bool {
    let rest = text.trim_start_matches(|c: char| c.is_whitespace() && c != '\n');
    rest.is_empty() || rest.starts_with('\n') || rest.starts_with("--")
}
