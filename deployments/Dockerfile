FROM --platform=$BUILDPLATFORM golang:1.26 AS build
WORKDIR /src
COPY go.mod go.sum ./
RUN go mod download
COPY . .
ARG TARGETOS TARGETARCH VERSION=dev
RUN CGO_ENABLED=0 GOOS=$TARGETOS GOARCH=$TARGETARCH go build -trimpath \
    -ldflags "-s -w -X caserver/internal/cli.version=$VERSION -X main.version=$VERSION" -o /out/bin/ ./cmd/... \
    && mkdir -p -m 0700 /out/state/caserver

FROM scratch
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /out/bin/ /usr/local/bin/
COPY --from=build --chown=65532:65532 /out/state/ /var/lib/
ENV PATH=/usr/local/bin
ENV CASERVER_LISTEN=:8443
ENV CASERVER_DATA_DIR=/var/lib/caserver
ENV CASERVER_NO_PRIVATE_DATABASE=true
USER 65532:65532
EXPOSE 8443
ENTRYPOINT ["caserver"]
CMD ["serve"]
