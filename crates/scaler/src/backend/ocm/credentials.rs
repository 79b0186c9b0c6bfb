//! What we present to OCM, and when it must be renewed.

use std::fmt;

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use jiff::Timestamp;
use serde::Deserialize;
use url::form_urlencoded;

/// The public client that OCM's offline tokens are issued to.
const CLIENT_ID: &str = "cloud-services";
const RENEW_WITHIN_SECONDS: i64 = 60;

#[derive(Clone, PartialEq, Eq)]
pub enum Credentials {
    /// An offline or refresh token, which is exchanged, or an access token, which is used as it is.
    Token(String),
    ServiceAccount {
        id: String,
        secret: String,
    },
}

impl fmt::Debug for Credentials {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Credentials(..)")
    }
}

/// Read without checking the signature, which is the server's business.
#[derive(Deserialize)]
struct Claims {
    typ: Option<String>,
    exp: Option<i64>,
}

fn claims(token: &str) -> Option<Claims> {
    let [_, payload, _] = token.split('.').collect::<Vec<_>>()[..] else {
        return None;
    };
    serde_json::from_slice(&URL_SAFE_NO_PAD.decode(payload).ok()?).ok()
}

fn is_access_token(token: &str) -> bool {
    claims(token).is_some_and(|claims| {
        claims
            .typ
            .is_none_or(|typ| ["bearer", "access"].contains(&typ.to_lowercase().as_str()))
    })
}

/// The token endpoint's answer.
#[derive(Deserialize)]
struct Grant {
    access_token: String,
    token_type: Option<String>,
    refresh_token: Option<String>,
    expires_in: Option<i64>,
}

pub(crate) enum Next {
    Present(String),
    /// Post this form to the token endpoint, and pass the answer to [`Session::accept`].
    Exchange(String),
}

pub(crate) struct Session {
    credentials: Credentials,
    /// With the second at which it expires, if that is known.
    access: Option<(String, Option<i64>)>,
}

impl Session {
    pub fn new(credentials: Credentials) -> Self {
        Self {
            credentials,
            access: None,
        }
    }

    pub fn next(&self, now: Timestamp) -> Next {
        if let Some((token, expiry)) = &self.access
            && expiry.is_none_or(|expiry| expiry >= now.as_second() + RENEW_WITHIN_SECONDS)
        {
            return Next::Present(token.clone());
        }
        let mut form = form_urlencoded::Serializer::new(String::new());
        match &self.credentials {
            Credentials::Token(token) if is_access_token(token) => {
                return Next::Present(token.clone());
            }
            Credentials::Token(token) => form
                .append_pair("grant_type", "refresh_token")
                .append_pair("client_id", CLIENT_ID)
                .append_pair("refresh_token", token),
            Credentials::ServiceAccount { id, secret } => form
                .append_pair("grant_type", "client_credentials")
                .append_pair("client_id", id)
                .append_pair("client_secret", secret)
                .append_pair("scope", "openid"),
        };
        Next::Exchange(form.finish())
    }

    /// Returns the access token, if the answer holds one.
    pub fn accept(&mut self, answer: &[u8], now: Timestamp) -> Option<String> {
        let grant: Grant = serde_json::from_slice(answer).ok()?;
        let is_bearer = (grant.token_type).is_none_or(|kind| kind.eq_ignore_ascii_case("bearer"));
        if grant.access_token.is_empty() || !is_bearer {
            return None;
        }
        if let (Credentials::Token(old), Some(new)) = (&mut self.credentials, grant.refresh_token)
            && !new.is_empty()
        {
            *old = new;
        }
        let expiry = match grant.expires_in {
            Some(seconds) => Some(now.as_second().saturating_add(seconds)),
            None => claims(&grant.access_token).and_then(|claims| claims.exp),
        };
        self.access = Some((grant.access_token.clone(), expiry));
        Some(grant.access_token)
    }

    /// Returns whether there was an exchanged token, so that a new one might do better.
    pub fn forget_access(&mut self) -> bool {
        self.access.take().is_some()
    }

    /// Servers may quote what they were sent.
    pub fn redact(&self, text: &str) -> String {
        let (Credentials::Token(secret) | Credentials::ServiceAccount { secret, .. }) =
            &self.credentials;
        let encoded: String = form_urlencoded::byte_serialize(secret.as_bytes()).collect();
        [secret, &encoded]
            .into_iter()
            .chain(self.access.iter().map(|(token, _)| token))
            .filter(|secret| !secret.is_empty())
            .fold(text.to_owned(), |text, secret| {
                text.replace(secret, "[redacted]")
            })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn jwt(claims: &str) -> String {
        format!("e30.{}.c2ln", URL_SAFE_NO_PAD.encode(claims))
    }

    fn at(second: i64) -> Timestamp {
        Timestamp::from_second(second).unwrap()
    }

    #[test]
    fn tokens_are_told_apart_by_their_type() {
        for (token, is_access) in [
            (jwt(r#"{"typ":"Bearer"}"#), true),
            (jwt(r#"{"typ":"Access"}"#), true),
            (jwt("{}"), true),
            (jwt(r#"{"typ":"Offline"}"#), false),
            (jwt(r#"{"typ":"Refresh"}"#), false),
            ("not.a.jwt".to_owned(), false),
            ("opaque".to_owned(), false),
        ] {
            let next = Session::new(Credentials::Token(token.clone())).next(at(0));
            assert_eq!(matches!(next, Next::Present(_)), is_access, "{token}");
        }
    }

    #[test]
    fn an_access_token_is_renewed_in_its_last_minute_with_the_newest_refresh_token() {
        let mut session = Session::new(Credentials::Token("first".into()));
        let answer = br#"{"access_token":"a","expires_in":900,"refresh_token":"b&c=d"}"#;
        session.accept(answer, at(0)).unwrap();
        assert!(matches!(session.next(at(840)), Next::Present(token) if token == "a"));
        assert!(matches!(session.next(at(841)), Next::Exchange(_)));

        let answer = format!(r#"{{"access_token":"{}"}}"#, jwt(r#"{"exp":2000}"#));
        session.accept(answer.as_bytes(), at(841)).unwrap();
        assert!(matches!(session.next(at(1900)), Next::Present(_)));
        assert!(
            matches!(session.next(at(1990)), Next::Exchange(form) if form.ends_with("refresh_token=b%26c%3Dd"))
        );
        let unusable = br#"{"access_token":"a","token_type":"mac"}"#;
        assert_eq!(session.accept(unusable, at(0)), None);
    }
}
