//! Keeps out other users of this machine, and other pages in the browser.

use std::sync::Arc;

use aws_lc_rs::constant_time::verify_slices_are_equal;
use axum::{
    extract::{Query, Request, State},
    http::{HeaderName, HeaderValue, StatusCode, header},
    middleware::Next,
    response::{IntoResponse, Response},
};

#[derive(serde::Deserialize)]
struct Token {
    token: String,
}

const HEADERS: [(HeaderName, &str); 4] = [
    (
        header::CONTENT_SECURITY_POLICY,
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
         form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    ),
    (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
    (header::REFERRER_POLICY, "same-origin"),
    (header::CACHE_CONTROL, "no-store"),
];

/// The token is in each URL and not in a cookie, which a browser would send to every port of this machine.
pub struct Guard {
    port: u16,
    token: String,
}

impl Guard {
    pub fn new(port: u16) -> Self {
        Self {
            port,
            token: uuid::Uuid::new_v4().simple().to_string(),
        }
    }

    pub fn url(&self) -> String {
        format!("http://127.0.0.1:{}/?token={}", self.port, self.token)
    }

    fn is_own(&self, scheme: &str, value: &HeaderValue) -> bool {
        ["127.0.0.1", "localhost"]
            .iter()
            .any(|host| *value == format!("{scheme}{host}:{}", self.port))
    }

    fn refusal(&self, request: &Request) -> Option<(StatusCode, &'static str)> {
        let headers = request.headers();
        // A name that another site has pointed at this machine would make its pages ours.
        if !headers
            .get(header::HOST)
            .is_some_and(|it| self.is_own("", it))
            || headers
                .get(header::ORIGIN)
                .is_some_and(|it| !self.is_own("http://", it))
        {
            return Some((
                StatusCode::FORBIDDEN,
                "The dashboard answers only under the address that `hostel dashboard` printed.\n",
            ));
        }
        let given = Query::<Token>::try_from_uri(request.uri());
        let has_token = given.is_ok_and(|it| {
            verify_slices_are_equal(it.token.as_bytes(), self.token.as_bytes()).is_ok()
        });
        let is_asset = crate::ASSETS.iter().any(|it| it.0 == request.uri().path());
        (!has_token && !is_asset).then_some((
            StatusCode::UNAUTHORIZED,
            "Open the whole URL that `hostel dashboard` printed. Each start has a new token.\n",
        ))
    }
}

pub async fn check(State(guard): State<Arc<Guard>>, request: Request, next: Next) -> Response {
    let mut response = match guard.refusal(&request) {
        Some(refusal) => refusal.into_response(),
        None => next.run(request).await,
    };
    response
        .headers_mut()
        .extend(HEADERS.map(|(name, value)| (name, HeaderValue::from_static(value))));
    response
}
