# Runs nats-server where there is no Volery, as in the official image, and has it reload when
# `volery follower` changes its files. `volery init` writes this file, and sets the variables above.
umask 077

as_number() (IFS=.-+; set -- $1; echo $(($1 * 1000000 + $2 * 1000 + $3)))

version=$(nats-server --version) || exit
version=${version##*v}
if ! [ "$(as_number "$version")" -ge "$(as_number "$oldest")" ]; then
    echo "nats-server $version can lose data; use an image of $oldest or later," \
        'or run `volery install-server --to DIR` and put DIR first on PATH' >&2
    exit 1
fi
if [ -n "$key_file" ]; then
    key=$(tr -cd 'A-Za-z0-9+/=_-' <"$key_file") || exit
    export VOLERY_STORE_KEY="\"$key\""
    # With a wrong key, nats-server would start on an empty store.
    if [ "$(printf 'volery store %s' "$key" | sha256sum)" != "$(cat "$seal")  -" ]; then
        echo "$key_file is not the key with which the store is encrypted" >&2
        exit 1
    fi
fi

fingerprint() { md5sum "$config" "$pem" "$ca" 2>/dev/null; }

seen=$(fingerprint)
rm -f "$config.pid"
nats-server --config "$config" --pid "$config.pid" &
server=$!
trap 'kill -INT $server' INT TERM

while kill -0 $server 2>/dev/null; do
    sleep 0.5
    [ -s "$config.pid" ] || continue  # Until then, HUP would end it.
    if now=$(fingerprint); [ "$now" != "$seen" ]; then
        seen=$now
        kill -HUP $server
    fi
done
wait $server
