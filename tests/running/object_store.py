"""A stand-in for gs://, in memory. It has whole objects, and no folder, rename or append."""

import io

import fsspec


class ObjectStore(fsspec.AbstractFileSystem):
    protocol = ("gs", "gcs")
    cachable = False
    objects: dict

    def ls(self, path, detail=True, **_):
        prefix = self._strip_protocol(path) + "/"
        names = {
            prefix + key[len(prefix) :].split("/")[0]
            for key in list(self.objects)
            if key.startswith(prefix)
        }
        if not names:
            raise FileNotFoundError(path)
        return [self.info(name) if detail else name for name in sorted(names)]

    def info(self, path, **_):
        name = self._strip_protocol(path)
        if name in self.objects:
            return {"name": name, "size": len(self.objects[name]), "type": "file"}
        if any(key.startswith(name + "/") for key in list(self.objects)):
            return {"name": name, "size": 0, "type": "directory"}
        raise FileNotFoundError(path)

    def _open(self, path, mode="rb", **_):
        name, objects = self._strip_protocol(path), self.objects
        if mode == "rb":
            self.info(name)
            return io.BytesIO(objects[name])
        assert mode == "wb", "an object cannot be appended to"

        class Upload(io.BytesIO):
            def close(self):
                if not self.closed:
                    objects[name] = self.getvalue()
                super().close()

        return Upload()

    def rm_file(self, path):
        self.objects.pop(self._strip_protocol(path), None)

    def mv(self, *_, **__):
        raise AssertionError("an object cannot be renamed")
