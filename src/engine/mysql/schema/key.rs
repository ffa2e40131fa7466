//! A table's indexes and constraints.

use serde::{Deserialize, Serialize};

use super::super::quote;
use super::tokens::{Cursor, Quoting, tokens};
use crate::engine::joined;
use crate::lcr::{Effect, TableName};

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub enum Role {
    Primary,
    Unique,
    #[default]
    Plain,
    Fulltext,
    Spatial,
    Vector,
    Foreign,
    Check,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Term {
    /// `None` for an expression.
    pub column: Option<String>,
    /// The expression, or the length of a prefix and the order.
    pub rest: String,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Key {
    /// Empty until the table gives it one.
    pub name: String,
    /// Its name before the statement at hand; `None` if that adds it.
    #[serde(skip)]
    pub origin: Option<String>,
    pub role: Role,
    pub terms: Vec<Term>,
    pub references: Option<(TableName, Vec<String>)>,
    /// An index's options, a foreign key's actions, or all of a check.
    pub tail: String,
    /// The server made it for a foreign key, and drops it once another will do.
    pub is_helper: bool,
    /// It refers to a table that is not there, which no other engine allows.
    pub is_dangling: bool,
    /// For a foreign key, what its helper is to be called.
    #[serde(skip)]
    pub helper_name: String,
}

impl Role {
    pub fn is_index(self) -> bool {
        !matches!(self, Self::Foreign | Self::Check)
    }
}

impl Key {
    pub fn on(role: Role, column: &str) -> Self {
        Self {
            role,
            terms: vec![Term { column: Some(column.into()), rest: String::new() }],
            ..Self::default()
        }
    }

    pub fn comes_next(cursor: Cursor<'_>) -> bool {
        cursor.sees("CONSTRAINT PRIMARY UNIQUE KEY INDEX FULLTEXT SPATIAL FOREIGN CHECK") || { cursor }
            .eat("VECTOR KEY|INDEX")
    }

    /// `column` is the one in whose definition it stands, if it does.
    pub fn read(mut cursor: Cursor<'_>, database: &str, column: Option<&str>) -> Option<Self> {
        let mut key = Self::default();
        if cursor.eat("CONSTRAINT") && !cursor.sees("PRIMARY UNIQUE FOREIGN CHECK REFERENCES") {
            cursor.eat("IF NOT EXISTS");
            key.name = cursor.name()?;
        }
        if cursor.sees("CHECK") {
            return Some(Self { role: Role::Check, tail: cursor.spelled(), ..key });
        }
        if let Some(column) = column {
            key = Self { name: key.name, ..Self::on(Role::Foreign, column) };
        } else {
            key.read_head(&mut cursor)?;
            key.read_terms(&mut cursor)?;
        }
        if cursor.eat("REFERENCES") {
            let other = cursor.qualified(database)?;
            let columns = cursor.group().map(Cursor::items).unwrap_or_default();
            key.references =
                Some((other, columns.into_iter().map(|mut item| item.name()).collect::<Option<_>>()?));
            key.tail = cursor.spelled().to_uppercase();
        } else {
            key.tail = cursor.until(|token| token.is_any("ALGORITHM LOCK WAIT NOWAIT")).spelled();
        }
        Some(key)
    }

    /// Up to the list of columns, or the ON of a CREATE INDEX.
    pub fn read_head(&mut self, cursor: &mut Cursor<'_>) -> Option<()> {
        use Role::{Foreign, Fulltext, Primary, Spatial, Unique, Vector};
        let roles = [
            ("PRIMARY", Primary),
            ("UNIQUE", Unique),
            ("FULLTEXT", Fulltext),
            ("SPATIAL", Spatial),
            ("VECTOR", Vector),
            ("FOREIGN", Foreign),
        ];
        self.role =
            roles.into_iter().find(|(word, _)| cursor.eat(word)).map_or(Role::Plain, |(_, role)| role);
        cursor.eat("KEY|INDEX");
        cursor.eat("IF NOT EXISTS");
        let name = if cursor.sees("( USING") { String::new() } else { cursor.name()? };
        match self.role {
            Foreign => self.helper_name = name,
            _ if name.is_empty() => {}
            _ => self.name = name,
        }
        cursor.until(|token| token.is_any("( ON"));
        Some(())
    }

    pub fn read_terms(&mut self, cursor: &mut Cursor<'_>) -> Option<()> {
        for mut item in cursor.group()?.items() {
            let column = item.name();
            let rest = item.until(|token| token.is("ASC")).spelled();
            self.terms.push(Term { rest: if column.is_some() { rest.to_uppercase() } else { rest }, column });
        }
        Some(())
    }

    /// Empty if one of its terms is an expression.
    pub fn columns(&self) -> Vec<String> {
        self.terms.iter().map(|term| term.column.clone()).collect::<Option<_>>().unwrap_or_default()
    }

    /// Whether it is a check with a name in it that `is_meant`.
    pub fn names(&self, is_meant: impl Fn(&str) -> bool) -> bool {
        self.role == Role::Check
            && tokens(&self.tail, Quoting::default())
                .iter()
                .any(|word| word.is_name() && is_meant(&word.text))
    }

    /// Whether the two could not stand in one table.
    pub fn clashes_with(&self, other: &Self) -> bool {
        (self.role == other.role || self.role.is_index() && other.role.is_index())
            && same_name(&self.name, &other.name)
    }

    pub fn has_prefix(&self) -> bool {
        self.terms.iter().any(|term| term.rest.starts_with('('))
    }

    /// Whether it is an index by which rows can be found from these columns.
    pub fn serves(&self, columns: &[String]) -> bool {
        let fits = |(term, column): (&Term, &String)| {
            term.column.as_ref().is_some_and(|name| same_name(name, column)) && !term.rest.starts_with('(')
        };
        matches!(self.role, Role::Primary | Role::Unique | Role::Plain)
            && self.terms.len() >= columns.len()
            && self.terms.iter().zip(columns).all(fits)
    }

    /// What a foreign key does on a DELETE or an UPDATE.
    pub fn effect(&self, event: &str) -> Option<Effect> {
        let effects = [("CASCADE", Effect::Follow), ("SET NULL", Effect::SetNull)];
        effects
            .into_iter()
            .find(|(words, _)| self.tail.contains(&format!("{event} {words}")))
            .map(|(_, effect)| effect)
    }

    /// What follows an index's name.
    pub fn definition(&self) -> String {
        let term = |term: &Term| {
            format!("{} {}", term.column.as_deref().map(quote).unwrap_or_default(), term.rest)
                .trim()
                .to_owned()
        };
        format!("({}) {}", joined(&self.terms, ", ", term), self.tail).trim_end().to_owned()
    }

    /// What precedes it.
    pub fn keyword(&self) -> &'static str {
        match self.role {
            Role::Primary => "PRIMARY KEY",
            Role::Unique => "UNIQUE KEY",
            Role::Fulltext => "FULLTEXT KEY",
            Role::Spatial => "SPATIAL KEY",
            Role::Vector => "VECTOR KEY",
            Role::Plain => "KEY",
            Role::Foreign | Role::Check => "CONSTRAINT",
        }
    }
}

/// The names of columns, indexes and constraints ignore case.
pub fn same_name(one: &str, other: &str) -> bool {
    one.chars().flat_map(char::to_lowercase).eq(other.chars().flat_map(char::to_lowercase))
}
