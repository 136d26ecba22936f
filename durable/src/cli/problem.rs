//! The command's errors and exit codes. Passwords are removed from a message before it is printed.

use std::io::Write;
use std::process::ExitCode;

use super::screen::{Screen, escape_text};
use crate::Error;

pub type Result<T = ()> = std::result::Result<T, Problem>;

#[derive(Clone, Copy)]
pub enum Code {
    /// The reader closed the pipe, as `head` does, which is not a failure.
    BrokenPipe = 0,
    Failed = 1,
    Usage = 2,
    NotFound = 3,
    Database = 4,
}

pub struct Problem {
    code: Code,
    message: String,
}

impl Problem {
    pub fn new(code: Code, message: impl Into<String>) -> Self {
        Self { code, message: message.into() }
    }

    pub fn usage(message: impl Into<String>) -> Self {
        Self::new(Code::Usage, message)
    }

    /// Adds this to the message of a database error.
    pub fn if_database(mut self, more: &str) -> Self {
        if matches!(self.code, Code::Database) {
            self.message += more;
        }
        self
    }

    pub fn report(self, screen: Screen) -> ExitCode {
        if !matches!(self.code, Code::BrokenPipe) {
            screen.error(&redact(&self.message));
        }
        ExitCode::from(self.code as u8)
    }
}

impl From<Error> for Problem {
    fn from(error: Error) -> Self {
        let code = match &error {
            Error::NotFound { .. } | Error::UnknownSchedule { .. } | Error::UnknownToken => Code::NotFound,
            Error::InvalidArgument { .. } | Error::InvalidValue { .. } | Error::Config { .. } => Code::Usage,
            Error::Database(_) | Error::Encoding { .. } | Error::SchemaTooOld { .. } | Error::SchemaTooNew { .. } => {
                Code::Database
            }
            _ => Code::Failed,
        };
        Self::new(code, error.to_string())
    }
}

/// Prints clap's help or error. An error may quote a misplaced database URL, so it is redacted and escaped first.
pub fn report_usage(error: &clap::Error) -> ExitCode {
    let plain = error.render().to_string();
    let safe: Vec<String> = redact(&plain).split('\n').map(escape_text).collect();
    let _ = match safe.join("\n") {
        safe if safe != plain && error.use_stderr() => std::io::stderr().write_all(safe.as_bytes()),
        _ => error.print(),
    };
    ExitCode::from(if error.use_stderr() { Code::Usage as u8 } else { 0 })
}

/// Takes the passwords out of any URL that was on the command line, and is quoted in this text.
fn redact(text: &str) -> String {
    let arguments = std::env::args_os().map(|argument| argument.to_string_lossy().into_owned());
    arguments.fold(text.to_owned(), |text, argument| {
        // The text may quote an argument without what stands before the URL, such as `--since=`, `-n` or `@`.
        let value = &argument[["://", "password="].iter().filter_map(|it| argument.find(it)).min().unwrap_or(0)..];
        let redacted = redact_url(value);
        let quoted = format!("{value:?}");
        if redacted == value {
            text
        } else {
            text.replace(quoted.trim_matches('"'), &redacted).replace(value, &redacted)
        }
    })
}

/// Hides a URL's password. A password that is not percent-encoded can hold any character and make the URL invalid, so
/// this does not parse the URL, and may hide too much.
pub fn redact_url(url: &str) -> String {
    let url = url.find("password=").map_or_else(|| url.to_owned(), |at| format!("{}password=***", &url[..at]));
    let secret = || {
        let user = url.find("://")? + 3;
        Some(user + url[user..].find(':')? + 1..url.rfind('@')?).filter(|secret| !secret.is_empty())
    };
    secret().map_or_else(|| url.clone(), |secret| format!("{}***{}", &url[..secret.start], &url[secret.end..]))
}
