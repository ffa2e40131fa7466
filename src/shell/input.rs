//! Where lines come from: OBEY files first, then a terminal or standard input.

use std::collections::VecDeque;
use std::io::{BufRead, IsTerminal, Read};

use anyhow::{Result, ensure};

use super::editor::Editor;
use crate::home::{Home, text};

const MAX_OBEY_DEPTH: usize = 16;
const MAX_LINE_BYTES: u64 = 1 << 20;

#[derive(Default)]
pub struct Input {
    /// The unread lines of each open file, innermost last.
    files: Vec<VecDeque<String>>,
    terminal: Option<Editor>,
}

impl Input {
    /// Turns on line editing, if a person is typing.
    pub fn use_terminal(&mut self, home: &Home) -> Result<()> {
        if std::io::stdin().is_terminal() && std::io::stdout().is_terminal() {
            self.terminal = Some(Editor::new(home)?);
        }
        Ok(())
    }

    pub fn is_terminal(&self) -> bool {
        self.terminal.is_some()
    }

    pub fn open(&mut self, text: &str) -> Result<()> {
        let is_too_deep = self.files.len() >= MAX_OBEY_DEPTH;
        if is_too_deep {
            // Or else a file that obeys itself twice would go on for ever.
            self.files.clear();
        }
        ensure!(!is_too_deep, "OBEY files are nested more than {MAX_OBEY_DEPTH} deep; does one obey itself?");
        self.files.push(text.lines().map(str::to_owned).collect());
        Ok(())
    }

    pub fn next_from_file(&mut self) -> Option<String> {
        loop {
            match self.files.last_mut()?.pop_front() {
                Some(line) => return Some(line),
                None => self.files.pop(),
            };
        }
    }

    /// `None` at the end of input.
    pub fn next_typed(&mut self, prompt: &str) -> Result<Option<String>> {
        if let Some(editor) = &mut self.terminal {
            return editor.read(prompt);
        }
        let mut line = Vec::new();
        let length = std::io::stdin().lock().take(MAX_LINE_BYTES).read_until(b'\n', &mut line)?;
        ensure!(
            (length as u64) < MAX_LINE_BYTES,
            "a line of input is longer than {MAX_LINE_BYTES} bytes; it cannot be a command"
        );
        Ok((length > 0).then(|| text::decode(&line).trim_end().to_owned()))
    }

    pub fn remember(&mut self, line: &str) {
        if let Some(editor) = self.terminal.as_mut().filter(|_| self.files.is_empty()) {
            editor.remember(line);
        }
    }
}
