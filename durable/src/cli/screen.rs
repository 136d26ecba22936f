//! Prints the command's output. Stored text goes through [`escape_text`], so that it cannot control the terminal.

use std::fmt::Display;
use std::io::{ErrorKind, IsTerminal, Write};

use clap::builder::styling::{AnsiColor, Style};
use serde::Serialize;
use tabwriter::TabWriter;

use super::problem::{Code, Problem, Result};
use crate::Status;
use crate::admin::{Run, Timestamp};

pub const PLAIN: Style = Style::new();
pub const BOLD: Style = Style::new().bold();
pub const DIM: Style = Style::new().dimmed();
pub const GOOD: Style = AnsiColor::Green.on_default();
pub const WARNING: Style = AnsiColor::Yellow.on_default();
pub const BAD: Style = AnsiColor::Red.on_default();

/// A row with a longer cell than this, other than its last, is not aligned. One such id would widen every row.
const LONGEST_ALIGNED_CELL: usize = 128;

/// Whether this is a control character, a line separator, or a mark that changes the direction of text.
fn needs_escape(c: char) -> bool {
    c.is_control()
        || matches!(c, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

fn escape_with(text: &str, escape: impl Fn(char) -> String) -> String {
    text.chars().fold(String::with_capacity(text.len()), |mut safe, c| {
        if needs_escape(c) {
            safe += &escape(c)
        } else {
            safe.push(c)
        }
        safe
    })
}

pub fn escape_text(text: &str) -> String {
    escape_with(text, |c| c.escape_default().to_string())
}

/// Escapes compact JSON without changing its value: such characters occur only in its strings, where `\u` is allowed.
fn escape_json(json: &str) -> String {
    escape_with(json, |c| format!("\\u{:04x}", u32::from(c)))
}

/// Some text in a table or a line.
pub struct Cell(String, Style);

pub fn cell(text: impl Display) -> Cell {
    styled(text, PLAIN)
}

pub fn styled(text: impl Display, style: Style) -> Cell {
    let text = escape_text(&text.to_string());
    let style = if text.is_empty() { PLAIN } else { style };
    Cell(text, style)
}

pub fn optional(text: Option<impl Display>) -> Cell {
    text.map_or_else(|| styled("-", DIM), cell)
}

pub fn status(status: &Status) -> Cell {
    styled(
        status,
        match status {
            Status::Completed => GOOD,
            Status::Failed | Status::Stalled => BAD,
            Status::Queued | Status::Waiting => WARNING,
            Status::Running => AnsiColor::Cyan.on_default(),
            _ => DIM,
        },
    )
}

/// A run's status, or that it is paused.
pub fn status_of(run: &Run) -> Cell {
    if run.paused { styled(format!("{}, paused", run.status), WARNING) } else { status(&run.status) }
}

pub fn time(time: Timestamp) -> String {
    format!("{time:.0}")
}

/// Formats the time from one moment to another in at most two units, such as `3m 20s`.
pub fn elapsed(from: Timestamp, to: Timestamp) -> String {
    seconds((to.as_millisecond() - from.as_millisecond()) as f64 / 1e3)
}

pub fn seconds(seconds: f64) -> String {
    match ((seconds * 1e3).round() as i64).max(0) {
        ms @ ..1000 => format!("{ms}ms"),
        ms @ ..60_000 => format!("{:.1}s", ms as f64 / 1e3),
        ms @ ..3_600_000 => format!("{}m {}s", ms / 60_000, ms / 1000 % 60),
        ms @ ..86_400_000 => format!("{}h {}m", ms / 3_600_000, ms / 60_000 % 60),
        ms => format!("{}d {}h", ms / 86_400_000, ms / 3_600_000 % 24),
    }
}

#[derive(Clone, Copy)]
pub struct Screen {
    pub json: bool,
}

impl Screen {
    /// Prints text without escaping it. Styles are dropped if the output is not a terminal, or if `NO_COLOR` is set.
    pub fn raw(self, text: &str) -> Result {
        let mut out = anstream::stdout().lock();
        out.write_all(text.as_bytes()).and_then(|()| out.flush()).map_err(|error| {
            let code = if error.kind() == ErrorKind::BrokenPipe { Code::BrokenPipe } else { Code::Failed };
            Problem::new(code, format!("cannot write the output: {error}"))
        })
    }

    pub fn json_text(self, json: &str) -> Result {
        self.raw(&(escape_json(json) + "\n"))
    }

    pub fn json(self, value: &impl Serialize) -> Result {
        self.json_text(&serde_json::to_string(value).map_err(|why| Problem::new(Code::Failed, why.to_string()))?)
    }

    pub fn line(self, cells: impl IntoIterator<Item = Cell>) -> Result {
        self.rows("", vec![cells.into_iter().collect()])
    }

    pub fn done(self, message: &str) -> Result {
        if self.json { self.json(&serde_json::json!({ "message": message })) } else { self.line([cell(message)]) }
    }

    pub fn heading(self, heading: &str) -> Result {
        self.raw(&format!("\n{BOLD}{heading}{BOLD:#}\n"))
    }

    /// Prints a row for each item or, if there are none, says so.
    pub fn table<T, const N: usize>(self, headings: [&str; N], items: &[T], row: impl Fn(&T) -> [Cell; N]) -> Result {
        if items.is_empty() {
            self.note("There are none.");
            return Ok(());
        }
        let headings = headings.map(|heading| styled(heading, BOLD));
        self.rows("", std::iter::once(headings).chain(items.iter().map(row)).map(Vec::from).collect())
    }

    /// Prints rows in aligned columns. Each row stays on one line, and no cell is cut short.
    pub fn rows(self, indent: &str, rows: Vec<Vec<Cell>>) -> Result {
        let mut table = TabWriter::new(Vec::new()).ansi(true).minwidth(0).padding(2);
        let written = rows.iter().try_for_each(|row| {
            let is_aligned = row.iter().rev().skip(1).all(|Cell(text, _)| text.chars().count() <= LONGEST_ALIGNED_CELL);
            let cells: Vec<_> = row.iter().map(|Cell(text, style)| format!("{style}{text}{style:#}")).collect();
            writeln!(table, "{indent}{}", cells.join(if is_aligned { "	" } else { "  " }))
        });
        let failed = |why: &dyn Display| Problem::new(Code::Failed, format!("cannot lay out a table: {why}"));
        written.map_err(|why| failed(&why))?;
        let aligned = table.into_inner().map_err(|why| failed(&why))?;
        // Empty cells at the end of a row leave their padding.
        let lines = String::from_utf8_lossy(&aligned)
            .lines()
            .map(|line| {
                format!(
                    "{}
",
                    line.trim_end()
                )
            })
            .collect::<String>();
        self.raw(&lines)
    }

    /// Prints a hint on standard error, unless the output is JSON for a script.
    pub fn note(self, text: &str) {
        if !self.json {
            let _ = writeln!(anstream::stderr(), "{DIM}{}{DIM:#}", escape_text(text));
        }
    }

    pub fn error(self, message: &str) {
        let _ = match self.json {
            true => {
                writeln!(std::io::stderr(), "{}", escape_json(&serde_json::json!({ "error": message }).to_string()))
            }
            false => writeln!(anstream::stderr(), "{BAD}error:{BAD:#} {}", escape_text(message)),
        };
    }

    /// Asks on the terminal, unless the user has confirmed already, and fails if the answer is not yes.
    pub fn confirm(self, question: &str, is_confirmed: bool) -> Result {
        if is_confirmed {
            return Ok(());
        } else if !std::io::stdin().is_terminal() {
            return Err(Problem::usage(format!("{question} There is no terminal to ask on: pass --yes")));
        }
        let _ = write!(std::io::stderr(), "{} [y/N] ", escape_text(question));
        let mut answer = String::new();
        let _ = std::io::stdin().read_line(&mut answer);
        let is_yes = matches!(answer.trim().to_lowercase().as_str(), "y" | "yes");
        is_yes.then_some(()).ok_or_else(|| Problem::new(Code::Failed, "nothing was done"))
    }
}
